"""Times a step of the built-in trainer and of the Python module beside PyTorch DDP and torchft.

Each round runs every contender once, in new processes. A run's figure is its mean time per step
after the warm-up, pauses included.
"""

import argparse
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
# Some seconds of each.
TIMED_STEPS = {
    "cpu": {"mlp": 150, "cnn": 70, "gpt": 30},
    "cuda": {"mlp": 2000, "cnn": 2000, "gpt": 600},
}


def count_gpus() -> int:
    import torch  # Only here, as that takes seconds.

    return torch.cuda.device_count()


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
    parser.add_argument("--rounds", type=positive, default=9)
    parser.add_argument("--steps", type=positive, help="timed steps per run")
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
    for number, order in in_turns(names, arguments.rounds):
        for kind, runs in results.items():
            for name in order:
                with contenders.start(name, kind, arguments.device) as training:
                    ms = training.milliseconds_per_step(
                        WARM_UP_STEPS, arguments.steps or steps[kind]
                    )
                runs[name].append(ms)
                print(f"round {number}: {kind} {name} {ms:.1f} ms", file=sys.stderr)
    report(results, names)


if __name__ == "__main__":
    main()
