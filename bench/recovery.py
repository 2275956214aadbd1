"""Times what a lost, new or frozen node costs the mlp workload, beside torchrun and torchft."""

import argparse
import contextlib
import itertools
import math
import os
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import snapshots
import workloads
from figures import cell, positive, print_row
from harness.processes import descendants, memory_mb
from harness.programs import Cluster, Program
from launchers import LAUNCHERS
from steps import Steps

HEARTBEAT_TIMEOUT = 3
KILL_INTERVAL = 15

Figures = dict[str, list[float]]


@contextlib.contextmanager
def lockstep_job(**keys: object) -> Iterator[tuple[Cluster, Program]]:
    """The job and its watcher, with one node that stays."""
    with tempfile.TemporaryDirectory() as scratch, Cluster(Path(scratch, "state")) as cluster:
        cluster.worker("stays")
        job = workloads.write_job(Path(scratch), "mlp", epochs=10**6, **keys)
        yield cluster, cluster.watch(cluster.submit(job))


def measure_lockstep(trials: int, figures: Figures) -> None:
    with lockstep_job() as (cluster, watch):
        steps = Steps(watch)
        nodes: list[Program] = []

        def add_node() -> None:
            nodes.append(cluster.worker("goes"))

        for _ in range(trials):
            figures["lockstep join"].append(steps.pause_for_join(add_node))
            frozen = steps.time_to_recover(lambda: nodes[-1].signal_all(signal.SIGSTOP))
            figures["lockstep freeze"].append(frozen)
            nodes[-1].signal_all(signal.SIGCONT)
            killed = steps.time_to_recover(lambda: nodes[-1].signal_all(signal.SIGKILL))
            figures["lockstep kill"].append(killed)


def measure_script(launcher: str, trials: int, figures: Figures, rank: int = 1) -> None:
    """`rank` is that of the node that goes."""
    with LAUNCHERS[launcher](rank == 0) as (source, add_node):
        steps = Steps(source)
        nodes: list[Program] = []
        for _ in range(trials):
            figures[f"{launcher} join"].append(
                steps.pause_for_join(lambda: nodes.append(add_node()))
            )
            if (steps.next()["node"] == "goes") != (rank == 0):
                sys.exit(f"bench: {launcher} gave rank {rank} to the wrong node")
            killed = steps.time_to_recover(lambda: nodes[-1].signal_all(signal.SIGKILL))
            figures[f"{launcher} kill"].append(killed)


def compare_restarts(trials: int) -> None:
    print(f"an unchanged script, seconds from kill -9 to the next step: median (worst) of {trials}")
    launchers = ("lockstep", "torchrun")
    print_row("", launchers)
    for rank in (1, 0):
        figures: Figures = defaultdict(list)
        for launcher in launchers:
            measure_script(launcher, trials, figures, rank)
        print_row(
            f"the node with rank {rank}", (cell(figures[f"{name} kill"]) for name in launchers)
        )


def compare(trials: int) -> None:
    figures: Figures = defaultdict(list)
    # In turns, so that a slow spell of the machine hits both.
    for share in filter(None, (math.ceil(trials / 2), trials // 2)):
        measure_lockstep(share, figures)
        measure_script("torchrun", share, figures)
        measure_script("torchft", share, figures)
    print(f"seconds: median (worst) of {trials}")
    names = ("lockstep", "torchrun", "torchft")
    print_row("", names)
    for fault, title in {"kill": "kill -9 to the next step", "join": "pause for a join"}.items():
        print_row(title, (cell(figures[f"{name} {fault}"]) for name in names))
    print_row("freeze to the next step", [cell(figures["lockstep freeze"])])
    print(f"A freeze includes the heartbeat timeout of {HEARTBEAT_TIMEOUT} s.")


def transfer(megabytes: int) -> None:
    # With AdamW, the state has 12 bytes for each parameter.
    layers = 8
    width = round(
        math.sqrt(784**2 / 4 / layers**2 + megabytes * 1e6 / 12 / layers) - 784 / 2 / layers
    )
    sizes = {
        "model": {"kind": "mlp", "hidden": [width] * (layers + 1)},
        "global_batch": 8,
        "micro_batch": 4,
    }
    with lockstep_job(**sizes, checkpoint={"every_steps": 0}) as (cluster, watch):
        steps = Steps(watch)
        steps.next(lambda step: step["step"] >= 3)
        sender = watch.event("generation")["members"][0]["pid"]
        alone = memory_mb(sender, "VmHWM")
        seconds, growth = [], []
        for _ in range(3):
            node = cluster.worker("joins")
            generation = steps.next(lambda step: step["world_size"] == 2)["generation"]
            recovery = next(
                e for e in watch.events().of("recovery") if e["generation"] == generation
            )
            seconds.append(recovery["transfer_seconds"])
            growth.append(
                [
                    memory_mb(pid, "VmHWM") - alone
                    for pid in (sender, *descendants(node.process.pid))
                ]
            )
            node.signal(signal.SIGTERM)
            node.wait()
    size, median = recovery["transfer_bytes"] / 1e6, statistics.median(seconds)
    sender_growth, joiner_growth = map(max, zip(*growth, strict=True))
    print(f"transfer of {size:.0f} MB: {median:.3f} s, {size / median:.0f} MB/s")
    growths = f"sender {sender_growth:+.0f} MB, joiner {joiner_growth:+.0f} MB"
    print(f"  peak memory, against {alone:.0f} MB for a trainer alone: {growths}")


def goodput(kills: int) -> None:
    with lockstep_job() as (cluster, watch):
        cluster.worker("other")
        steps = Steps(watch)
        began = steps.settle(2)
        for number in range(kills):
            time.sleep(max(0.0, began["time"] + (number + 0.5) * KILL_INTERVAL - time.time()))
            members = watch.events().of("generation")[-1]["members"]
            os.kill(members[number % len(members)]["pid"], signal.SIGKILL)
        ended = steps.next(lambda step: step["time"] >= began["time"] + kills * KILL_INTERVAL)
        events = [e for e in watch.events().of("step") if began["seq"] <= e["seq"] <= ended["seq"]]
    # From the steps' times alone: all of each gap between two generations, and every repeated step.
    lost, furthest = 0.0, began["step"]
    for before, after in itertools.pairwise(events):
        if before["generation"] != after["generation"] or after["step"] <= furthest:
            lost += after["time"] - before["time"]
        furthest = max(furthest, after["step"])
    share = lost / (ended["time"] - began["time"])
    print(f"{kills} kills, one every {KILL_INTERVAL} s: {share:.1%} of the time was lost")


def main() -> None:
    parts = ["faults", "script", "snapshots", "snapshot-cost", "transfer", "goodput"]
    parser = argparse.ArgumentParser(prog="./dev bench recovery", description=__doc__)
    parser.add_argument("--trials", type=positive, default=20)
    parser.add_argument("--kills", type=positive, default=8, help="for the goodput")
    parser.add_argument("--only", action="append", choices=parts)
    arguments = parser.parse_args()
    chosen = arguments.only or parts
    if "faults" in chosen:
        compare(arguments.trials)
    if "script" in chosen:
        compare_restarts(math.ceil(arguments.trials / 4))
    if "snapshots" in chosen:
        snapshots.compare_recovery(math.ceil(arguments.trials / 4))
    if "snapshot-cost" in chosen:
        snapshots.measure_costs()
    if "transfer" in chosen:
        for megabytes in (100, 1000):
            transfer(megabytes)
    if "goodput" in chosen:
        goodput(arguments.kills)


if __name__ == "__main__":
    main()
