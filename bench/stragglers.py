"""Measures throughput with 16 micro-batches on two trainers, of which one has a third of a core."""

import argparse
import contextlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import contenders
import workloads
from figures import in_turns, positive, print_row, ratio, spread
from harness.programs import Cluster, Program

MICRO_BATCHES = 16
# Two deals' worth.
WARM_UP_STEPS = 10
TIMED_STEPS = 10


def lockstep(kind: str, prefixes: Sequence[Sequence[str]]) -> float:
    with tempfile.TemporaryDirectory() as scratch, Cluster(Path(scratch, "state")) as cluster:
        for number, prefix in enumerate(prefixes):
            cluster.worker(f"node-{number}", prefix=prefix)
        samples = MICRO_BATCHES * workloads.MICRO_BATCH[kind]
        size = {"min": len(prefixes)}
        job = workloads.write_job(
            Path(scratch), kind, epochs=10**6, global_batch=samples, workers=size
        )
        training = contenders.Training(cluster.watch(cluster.submit(job)), pid=0)
        return training.milliseconds_per_step(
            WARM_UP_STEPS if len(prefixes) > 1 else 1, TIMED_STEPS
        )


def ddp(kind: str, prefixes: Sequence[Sequence[str]]) -> float:
    each = MICRO_BATCHES // len(prefixes)
    with contenders.pytorch(
        "accumulating", kind, "--accumulate", each, prefixes=prefixes
    ) as training:
        return training.milliseconds_per_step(2, TIMED_STEPS)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench stragglers", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--workload", choices=["mlp", "cnn"], default="cnn")
    arguments = parser.parse_args()
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        parser.error("this takes two cores")
    # The kernel may share a core equally among sessions rather than processes, so each has its own.
    fast, slow = (("setsid", "taskset", "-c", str(core)) for core in cores[:2])
    runs = {
        "the fast one alone": (lockstep, [fast]),
        "the slow one alone": (lockstep, [slow]),
        "both, Lockstep": (lockstep, [fast, slow]),
        "both, DDP": (ddp, [fast, slow]),
    }
    rates: dict[str, list[float]] = defaultdict(list)
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(Program("/bin/sh", "-c", "while :; do :; done", prefix=slow))
        for _, order in in_turns(list(runs), arguments.rounds):
            for name in order:
                measure, prefixes = runs[name]
                rates[name].append(1000 * MICRO_BATCHES / measure(arguments.workload, prefixes))
    summed = list(
        map(sum, zip(rates["the fast one alone"], rates["the slow one alone"], strict=True))
    )
    print_row("", ["micro-batches / s", "of the summed throughput"])
    for name in runs:
        print_row(name, [spread(rates[name]), ratio(rates[name], summed)])


if __name__ == "__main__":
    main()
