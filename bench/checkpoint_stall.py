"""Times what saving 1 GB of state costs one trainer, beside torch.save and async_save.

All figures come from the times of the steps. The pause is what the step after a save takes longer
than a usual one. The whole cost adds the same for all steps up to the next save, which a writer in
the background slows down.
"""

import argparse
import contextlib
import itertools
import tempfile
from collections.abc import Iterator
from statistics import median

import contenders
from figures import positive, print_row, spread

# Steps, which leave any of the writers the time to finish.
INTERVAL = 16


@contextlib.contextmanager
def start(name: str) -> Iterator[contenders.Training]:
    if name == "Lockstep":
        saves = {"every_steps": INTERVAL, "keep": 1}
        with contenders.lockstep(
            "built-in", "wide", trainers=1, global_batch=4, checkpoint=saves
        ) as training:
            yield training
        return
    with (
        tempfile.TemporaryDirectory() as folder,
        contenders.pytorch(
            "floor", "wide", "--save", name, folder, INTERVAL, prefixes=[()]
        ) as training,
    ):
        yield training


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench checkpoint", description=__doc__)
    parser.add_argument("--saves", type=positive, default=7)
    saves = parser.parse_args().saves
    print_row("seconds: median (range)", ["pause", "whole cost", "a usual step"])
    for name in ("Lockstep", "torch.save", "async_save"):
        with start(name) as training:
            times = training.step_times((saves + 1) * INTERVAL)[INTERVAL - 1 :]
        gaps = [after - before for before, after in itertools.pairwise(times)]
        cycles = [gaps[first : first + INTERVAL] for first in range(0, len(gaps), INTERVAL)]
        usual = [median(cycle[INTERVAL // 2 :]) for cycle in cycles]
        pauses = [cycle[0] - step for cycle, step in zip(cycles, usual, strict=True)]
        costs = [sum(cycle) - INTERVAL * step for cycle, step in zip(cycles, usual, strict=True)]
        print_row(name, (spread(seconds, 2) for seconds in (pauses, costs, usual)))


if __name__ == "__main__":
    main()
