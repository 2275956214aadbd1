"""Times what an unchanged script with snapshots pays for a lost node, and for the snapshots."""

import contextlib
import itertools
import json
import os
import random
import signal
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from figures import cell, print_row
from harness.processes import held_snapshot_bytes
from harness.programs import Cluster, Event, Program, environment, until
from launchers import SCRIPT, script_folder, under_torchrun
from steps import Steps

# Each workload trains for this many seconds, which gives several snapshots.
SECONDS = {"mlp": 60, "cnn": 60, "gpt": 60, "wide": 240}
# This long before and after a snapshot's own steps, the workers may be busy with it.
MARGIN_SECONDS = 0.1
NEVER = str(10**9)

Figures = dict[str, list[float]]


class Job:
    """The script with snapshots, on nodes of one slot."""

    def __init__(self, cluster: Cluster, folder: Path, source: Program, *arguments: str) -> None:
        self.cluster, self.steps = cluster, Steps(source)
        self.nodes: dict[str, Program] = {}
        self._names = (f"node{number:03}" for number in itertools.count())
        self.add_node()
        self.add_node()
        command = [sys.executable, SCRIPT, str(folder), *arguments]
        job = {"command": command, "working_dir": ".", "snapshots": True, "workers": {"min": 2}}
        (folder / "job.yaml").write_text(json.dumps(job))
        self.watch = cluster.watch(cluster.submit(folder / "job.yaml"))

    def add_node(self) -> None:
        name = next(self._names)
        env = environment(GLOO_SOCKET_IFNAME="lo", NODE=name)
        self.nodes[name] = self.cluster.worker(name, env=env)

    def member(self, rank: int) -> Event:
        member: Event = self.watch.events().of("generation")[-1]["members"][rank]
        return member


@contextlib.contextmanager
def with_snapshots(kind: str) -> Iterator[Job]:
    with script_folder() as (folder, source), Cluster(folder / "state") as cluster:
        yield Job(cluster, folder, source, kind, NEVER)


def time_fault(steps: Steps, fault: Callable[[], None], figures: Figures, name: str) -> None:
    """Notes the time to the restarted script's first step, and the work that it has to redo."""
    # A new node has had the time to start, and the fault may land anywhere between two saves.
    steps.next()
    time.sleep(random.uniform(8, 11))
    before = len(steps.source.lines)
    began = time.time()
    fault()

    def first_repeat() -> tuple[Event, Event] | None:
        pairs = itertools.pairwise(steps.source.events()[before - 1 :])
        return next(
            ((a, b) for a, b in pairs if b["step"] <= a["step"] or b["time"] > a["time"] + 0.3),
            None,
        )

    found = until(first_repeat)
    assert found is not None
    last, first = found
    usual = statistics.median(
        b["time"] - a["time"]
        for a, b in itertools.pairwise(steps.source.events()[before - 50 : before])
    )
    figures[f"{name} pause"].append(first["time"] - began)
    figures[f"{name} steps"].append(last["step"] - first["step"] + 1)
    figures[f"{name} redone"].append(figures[f"{name} steps"][-1] * usual)


def measure_lockstep(trials: int, figures: Figures) -> None:
    with with_snapshots("mlp") as job:
        job.steps.next()

        def signal_node(rank: int, number: int) -> None:
            node = job.nodes.pop(job.member(rank)["node"])
            (node.signal_all if number == signal.SIGKILL else node.signal)(number)

        for trial in range(trials):
            job.add_node()
            time_fault(job.steps, lambda: signal_node(trial % 2, signal.SIGKILL), figures, "node")  # noqa: B023
            job.add_node()
            time_fault(job.steps, lambda: signal_node(1, signal.SIGTERM), figures, "drain")
            time_fault(
                job.steps, lambda: os.kill(job.member(1)["pid"], signal.SIGKILL), figures, "rank"
            )


def measure_torchrun(trials: int, figures: Figures) -> None:
    with under_torchrun(goes_first=False, nodes="2") as (source, add_node):
        steps, nodes = Steps(source), [add_node()]
        steps.next()
        for _ in range(trials):
            # This agent waits in the rendezvous, as Lockstep's third node does.
            nodes.append(add_node())
            time_fault(steps, lambda: nodes[-2].signal_all(signal.SIGKILL), figures, "torchrun")


def compare_recovery(trials: int) -> None:
    figures: Figures = defaultdict(list)
    measure_lockstep(trials, figures)
    measure_torchrun(trials, figures)
    print(f"an unchanged script on two nodes, with a third to spare: median (worst) of {trials}")
    print_row("", ("seconds to a step", "seconds redone", "steps redone"))
    titles = {
        "node": "a node is killed",
        "rank": "a process is killed",
        "drain": "a node is drained",
    }
    for name, title in (titles | {"torchrun": "torchrun, a node is killed"}).items():
        steps = figures[f"{name} steps"]
        counted = f"{statistics.median(steps):.0f} ({max(steps):.0f})"
        print_row(title, (cell(figures[f"{name} pause"]), cell(figures[f"{name} redone"]), counted))
    sooner = statistics.median(figures["torchrun pause"]) / statistics.median(figures["node pause"])
    print(
        f"After a node's death, the next step comes {sooner:.1f} times sooner than under torchrun."
    )


def measure_cost(kind: str) -> list[str]:
    """Compares all steps with those that are far from any snapshot, within one run."""
    with with_snapshots(kind) as job:
        # The first snapshot is stored at once, and only the first two need new memory.
        stored = job.watch.event("snapshot", lambda event: "path" in event)
        second = job.watch.event("snapshot", lambda event: "path" not in event, after=stored)
        began = second["time"] + MARGIN_SECONDS
        peak = 0.0
        while time.time() < began + SECONDS[kind]:
            peak = max(
                peak, *(held_snapshot_bytes(node.process.pid) / 1e6 for node in job.nodes.values())
            )
            time.sleep(0.1)
        events = [event for event in job.watch.events().of("snapshot") if event["time"] > began]
        times = job.steps.source.events().values("step", "time")
    taken = [event for event in events if "path" not in event]
    # Whole intervals count, from after one snapshot until after the last.
    spans = [(a, b) for a, b in itertools.pairwise(times) if began < b and a < taken[-1]["time"]]
    usual = statistics.median(b - a for a, b in spans)
    busy = []
    for before, event in zip([{"time": began}, *events], events, strict=False):
        own_steps = event["time"] - event["cost_seconds"] - 2 * usual
        start = before["time"] if "path" in event else own_steps - MARGIN_SECONDS
        busy.append((start, event["time"] + usual + MARGIN_SECONDS))
    calm = statistics.mean(
        b - a for a, b in spans if not any(a < end and start < b for start, end in busy)
    )
    overall = statistics.mean(b - a for a, b in spans)
    size = taken[-1]["bytes"] / 1e6
    return [
        f"{1000 * calm:.1f}",
        f"{size:.0f}",
        f"{1000 * second['cost_seconds']:.0f}",
        f"{1000 * statistics.median(event['cost_seconds'] for event in taken):.0f}",
        f"{(taken[-1]['time'] - began) / len(taken):.1f}",
        f"{overall / calm - 1:.1%}",
        f"{peak / size:.2f}",
    ]


def measure_costs() -> None:
    titles = ["ms per step", "MB per rank", "ms for the second snapshot", "ms for a later one"]
    titles += ["seconds between two", "added to the step time", "states in a worker, at most"]
    columns = [measure_cost(kind) for kind in SECONDS]
    print_row("what snapshots cost", SECONDS)
    for title, cells in zip(titles, zip(*columns, strict=True), strict=True):
        print_row(title, cells)
