"""Measures the share of a step in which a trainer hashes its state to compare it with its peers'.

Two runs differ by more than that share, so it is read from the trainers' own timelines.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import mean

import contenders
import workloads
from figures import print_row
from harness.programs import Cluster

KINDS = ("mlp", "cnn", "gpt")
# By default, a job saves and compares all of its state once in this many steps.
PERIOD = 1000
# This job does so early, because the mlp's later steps are slower on some processors, which would
# flatter the share.
SAVED_STEP = 200
LAST_STEP, PROFILED_STEPS = SAVED_STEP + 50, 200


def write_job(folder: Path, contender: str, kind: str) -> Path:
    keys = {"workers": {"min": workloads.TRAINERS}, "checkpoint": {"every_steps": SAVED_STEP}}
    if contender == "built-in":
        return workloads.write_job(folder, kind, epochs=10**6, **keys)
    command = [sys.executable, str(contenders.HERE / "module_trainer.py"), kind]
    return workloads.write_keys(folder, {"command": command, **keys})


def measure(contender: str, kind: str) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch, Cluster(Path(scratch, "state")) as cluster:
        cluster.worker("node", workloads.TRAINERS)
        job = cluster.submit(write_job(Path(scratch), contender, kind))
        cluster.watch(job).event("step", lambda step: step["step"] == LAST_STEP)
        trace = Path(scratch, "trace.json")
        flags = ("--steps", PROFILED_STEPS, "--trace", trace, "--json")
        profile = json.loads(cluster.cli("profile", job, *flags))
        events = json.loads(trace.read_text())["traceEvents"]
    steps = range(profile["first_step"], profile["last_step"] + 1)
    if SAVED_STEP not in steps:
        sys.exit(f"the profile of {kind} came too late to cover step {SAVED_STEP}")

    microseconds: Counter[int] = Counter()
    for event in events:
        if event["name"] == "comparing the state":
            microseconds[event["args"]["step"]] += event["dur"]
    hashing = {step: microseconds[step] / 1000 / workloads.TRAINERS for step in steps}
    with_full = hashing.pop(SAVED_STEP)
    # The mean includes the full comparisons at the ends of epochs.
    usual = mean(hashing.values())
    step_time = mean(rank["step_ms"] for rank in profile["ranks"])
    share = (usual + (with_full - usual) / PERIOD) / step_time
    return [f"{step_time:.1f}", f"{usual:.3f}", f"{with_full - usual:.1f}", f"{share:.2%}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench drift", description=__doc__)
    parser.add_argument("--workload", action="append", choices=KINDS)
    arguments = parser.parse_args()
    print_row("", ["ms per step", "ms per spot check", "ms per full comparison", "share"])
    for kind in arguments.workload or KINDS:
        for contender in ("built-in", "python"):
            print_row(f"{kind}, {contender}", measure(contender, kind))


if __name__ == "__main__":
    main()
