"""Times a step of lockstep.transformers' Trainer beside Transformers' own under torchrun.

Both run bench/trainer_script.py on two processes. They take turns, as in `./dev bench`.
"""

import argparse
import contextlib
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import workloads
from contenders import Training
from figures import in_turns, positive, print_row, ratio, spread
from harness.programs import Program, environment, free_port, program_path

SCRIPT = Path(__file__).with_name("trainer_script.py")
CONTENDERS = ("lockstep", "torchrun")
WARM_UP_STEPS = 10
TIMED_STEPS = {"full": 8, "lora": 8}
ROUNDS_PER_START = 10


@contextlib.contextmanager
def start(contender: str, workload: str) -> Iterator[Training]:
    with tempfile.TemporaryDirectory() as folder:
        env = environment(TMPDIR=folder, GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
        script = [str(SCRIPT), contender, workload, folder]
        if contender == "lockstep":
            keys = {
                "command": [program_path("python"), *script],
                "checkpoint": {"every_steps": 0},
                "workers": {"min": workloads.TRAINERS},
            }
            job = workloads.write_keys(Path(folder), keys)
            flags = ("--workers", workloads.TRAINERS, "--device", "cpu", "--json")
            program = Program("lockstep", "run", job, *flags, env=env)
        else:
            launcher = ("-m", "torch.distributed.run", f"--master-port={free_port()}")
            size = f"--nproc-per-node={workloads.TRAINERS}"
            program = Program("python", *launcher, size, *script, env=env)
        with program:
            yield Training(program, program.process.pid)


def measure(workload: str, rounds: int, steps: int, runs: dict[str, list[float]]) -> None:
    with contextlib.ExitStack() as stack:
        trainings = {}
        for name in CONTENDERS:
            trainings[name] = stack.enter_context(start(name, workload))
            trainings[name].step_times(WARM_UP_STEPS)
            trainings[name].pause()
        for _, order in in_turns(CONTENDERS, rounds):
            for name in order:
                runs[name].append(trainings[name].take_turn(steps))
                print(f"{workload} {name} {runs[name][-1]:.1f} ms", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench trainer", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=30)
    parser.add_argument("--steps", type=positive, help="timed steps per turn")
    parser.add_argument("--workload", action="append", choices=list(TIMED_STEPS))
    arguments = parser.parse_args()
    results: dict[str, dict[str, list[float]]] = {
        workload: defaultdict(list) for workload in arguments.workload or TIMED_STEPS
    }
    for done in range(0, arguments.rounds, ROUNDS_PER_START):
        rounds = min(ROUNDS_PER_START, arguments.rounds - done)
        for workload, runs in results.items():
            measure(workload, rounds, arguments.steps or TIMED_STEPS[workload], runs)

    print("ms per step: median (fastest to slowest round)")
    print_row("", results)
    for name in CONTENDERS:
        print_row(name, (spread(runs[name]) for runs in results.values()))
    print("\nratio of the medians (95% confidence interval)")
    ratios = (ratio(runs["torchrun"], runs["lockstep"]) for runs in results.values())
    print_row("torchrun / lockstep", ratios)


if __name__ == "__main__":
    main()
