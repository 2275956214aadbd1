"""Times a step of the built-in trainer and of the Python module beside PyTorch DDP and torchft.

The contenders are started, warmed up and paused. In each round every one of them runs alone for
about a second, so that all see the same spells of a noisy machine. A turn's figure is its mean time
per step.
"""

import argparse
import contextlib
import sys
from collections import defaultdict

import contenders
from figures import in_turns, positive, print_row, ratio, spread

CONTENDERS = (*contenders.OURS, "stock", "tuned", "torchft", "floor")
RATIOS = (
    ("stock", "built-in"),
    ("tuned", "built-in"),
    ("torchft", "built-in"),
    ("built-in", "floor"),
    ("reproducible", "built-in"),
    ("tuned", "python"),
    ("torchft", "python"),
    ("python", "floor"),
)
WARM_UP_STEPS = 10
TIMED_STEPS = {
    "cpu": {"mlp": 40, "cnn": 20, "gpt": 8},
    "cuda": {"mlp": 2000, "cnn": 2000, "gpt": 600},
}
# Then all get new processes, as one start can be luckier than another.
ROUNDS_PER_START = {"cpu": 10, "cuda": 3}


def count_gpus() -> int:
    import torch  # Only here, as that takes seconds.

    return torch.cuda.device_count()


def measure(
    kind: str, names: list[str], device: str, rounds: int, steps: int, runs: dict[str, list[float]]
) -> None:
    with contextlib.ExitStack() as stack:
        trainings = {}
        for name in names:
            trainings[name] = stack.enter_context(contenders.start(name, kind, device))
            trainings[name].step_times(WARM_UP_STEPS)
            trainings[name].pause()
        for _, order in in_turns(names, rounds):
            for name in order:
                runs[name].append(trainings[name].take_turn(steps))
                print(
                    f"round {len(runs[name])}: {kind} {name} {runs[name][-1]:.1f} ms",
                    file=sys.stderr,
                )


def report(results: dict[str, dict[str, list[float]]], names: list[str]) -> None:
    print("ms per step: median (fastest to slowest round)")
    print_row("", results)
    for name in names:
        print_row(name, (spread(runs[name]) for runs in results.values()))
    print("\nratios of the medians (95% confidence interval)")
    for above, below in RATIOS:
        if above in names and below in names:
            print_row(
                f"{above} / {below}", (ratio(runs[above], runs[below]) for runs in results.values())
            )


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=30)
    parser.add_argument("--steps", type=positive, help="timed steps per turn")
    parser.add_argument("--workload", action="append", choices=list(TIMED_STEPS["cpu"]))
    parser.add_argument("--only", action="append", choices=CONTENDERS)
    parser.add_argument("--device", choices=list(TIMED_STEPS), default="cpu")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and (gpus := count_gpus()) < 2:
        parser.error(
            f"--device cuda takes two GPUs and the CUDA toolchain, but PyTorch sees {gpus}"
        )
    steps, names = TIMED_STEPS[arguments.device], arguments.only or list(CONTENDERS)
    results: dict[str, dict[str, list[float]]] = {
        kind: defaultdict(list) for kind in arguments.workload or steps
    }
    # A paused process's kernels would go on waiting on its GPU, so there each starts alone.
    groups = [names] if arguments.device == "cpu" else [[name] for name in names]
    per_start = ROUNDS_PER_START[arguments.device]
    for done in range(0, arguments.rounds, per_start):
        rounds = min(per_start, arguments.rounds - done)
        for kind, runs in results.items():
            for group in groups:
                measure(kind, group, arguments.device, rounds, arguments.steps or steps[kind], runs)
    report(results, names)


if __name__ == "__main__":
    main()
