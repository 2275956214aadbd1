"""What the benchmarks share in taking their flags and printing their results."""

import argparse
import random
from collections.abc import Iterable, Sequence
from statistics import median, quantiles

RESAMPLES = 2000


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def print_row(label: str, cells: Iterable[str]) -> None:
    print(f"{label:28}" + "".join(f"{cell:24}" for cell in cells).rstrip(), flush=True)


def spread(values: Sequence[float], digits: int = 1) -> str:
    """The median, and the range."""
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def cell(seconds: Sequence[float]) -> str:
    """The median, and the worst."""
    return f"{median(seconds):.3f} ({max(seconds):.3f})"


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """Of the medians, with a 95% confidence interval from drawing the rounds anew."""
    rounds = list(zip(above, below, strict=True))
    generator = random.Random(0)
    draws = [generator.choices(rounds, k=len(rounds)) for _ in range(RESAMPLES)]
    cuts = quantiles([median(a for a, _ in d) / median(b for _, b in d) for d in draws], n=40)
    return f"{median(above) / median(below):.2f} ({cuts[0]:.2f} to {cuts[-1]:.2f})"


def in_turns(names: Sequence[str], rounds: int) -> Iterable[tuple[int, Sequence[str]]]:
    """Each round's number and order. That rotates, so that a slow spell hits all names alike."""
    for number in range(rounds):
        shift = number % len(names)
        yield number + 1, [*names[shift:], *names[:shift]]
