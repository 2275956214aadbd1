"""Times a step on a stream beside one on indexed data, and a lane's move early and late in a job.

The two forms take turns, as the contenders of `./dev bench` do.
"""

import argparse
import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import contenders
import workloads
from figures import in_turns, positive, print_row, ratio, spread
from harness.programs import Cluster, Program, environment, program_path
from step_time import ROUNDS_PER_START, TIMED_STEPS, WARM_UP_STEPS

FORMS = ("indexed", "stream")
LOADING_PROCESSES = (0, 1)
# A shard lasts 90 steps, so a lane is equally far into one after both numbers of steps.
MOVES_AFTER_STEPS = (140, 1400)


def write_job(folder: str, *arguments: object) -> Path:
    script = contenders.HERE / "stream_trainer.py"
    job = {
        "command": [program_path("python"), *map(str, (script, *arguments))],
        "checkpoint": {"every_steps": 0},
        "workers": {"min": workloads.TRAINERS},
    }
    return workloads.write_keys(Path(folder), job)


@contextlib.contextmanager
def start_paused(kind: str, form: str, processes: int) -> Iterator[contenders.Training]:
    with tempfile.TemporaryDirectory() as folder:
        job = write_job(folder, kind, form, processes)
        flags = ("--workers", workloads.TRAINERS, "--device", "cpu", "--json")
        with Program("lockstep", "run", job, *flags, env=environment(TMPDIR=folder)) as run:
            training = contenders.Training(run, run.event("generation")["members"][0]["pid"])
            training.step_times(WARM_UP_STEPS)
            training.pause()
            yield training


def time_steps(kind: str, processes: int, rounds: int, steps: int) -> list[str]:
    runs: dict[str, list[float]] = defaultdict(list)
    for done in range(0, rounds, ROUNDS_PER_START["cpu"]):
        with contextlib.ExitStack() as stack:
            jobs = {
                form: stack.enter_context(start_paused(kind, form, processes)) for form in FORMS
            }
            for _, order in in_turns(FORMS, min(ROUNDS_PER_START["cpu"], rounds - done)):
                for form in order:
                    runs[form].append(jobs[form].take_turn(steps))
    return [*(spread(runs[form]) for form in FORMS), ratio(runs["stream"], runs["indexed"])]


def time_move(steps: int) -> float:
    """Returns the milliseconds between the steps before and after a trainer's death."""
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder, "state")) as cluster:
        cluster.worker("node", workloads.TRAINERS)
        watch = cluster.watch(job := cluster.submit(write_job(folder, "mlp", "stream", 0, steps)))
        watch.event("generation")
        cluster.cli("scale", job, "--min", 1)
        before = watch.event("step", lambda step: step["step"] == steps)
        after = watch.event("step", lambda step: step["step"] == steps + 1)
    if after["world_size"] != 1:
        raise RuntimeError("the survivor did not go on alone")
    return float(1000 * (after["time"] - before["time"]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench streams", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=30)
    parser.add_argument("--moves", type=positive, default=5, help="after each number of steps")
    parser.add_argument("--workload", action="append", choices=list(TIMED_STEPS["cpu"]))
    arguments = parser.parse_args()

    print_row("ms per step", [*FORMS, "stream / indexed"])
    for kind in arguments.workload or TIMED_STEPS["cpu"]:
        for processes in LOADING_PROCESSES:
            cells = time_steps(kind, processes, arguments.rounds, TIMED_STEPS["cpu"][kind])
            print_row(f"{kind}, num_workers={processes}", cells)

    pairs = [[time_move(steps) for steps in MOVES_AFTER_STEPS] for _ in range(arguments.moves)]
    early, late = zip(*pairs, strict=True)
    print()
    print_row("", [*(f"after {steps} steps" for steps in MOVES_AFTER_STEPS), "late / early"])
    print_row("ms for a lane's move", [spread(early, 0), spread(late, 0), ratio(late, early)])


if __name__ == "__main__":
    main()
