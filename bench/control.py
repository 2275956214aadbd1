"""Drives the real coordinator with thousands of simulated trainers, over gRPC on loopback."""

import argparse
import json
import os
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from figures import positive, print_row, spread
from harness.processes import memory_mb
from harness.programs import BUILD, Cluster, Event, Program

SLOTS_PER_NODE = 8
BETWEEN_STATUSES = 0.5
# So that a death falls anywhere between two heartbeats.
BETWEEN_DEATHS = 2.3


def processor_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextmanager
def asking(cluster: Cluster, *arguments: str) -> Iterator[list[float]]:
    """Runs a command again and again, and collects its milliseconds from start to exit."""
    times: list[float] = []
    enough = threading.Event()

    def ask() -> None:
        while not times or not enough.wait(BETWEEN_STATUSES):
            began = time.perf_counter()
            cluster.cli(*arguments)
            times.append(1000 * (time.perf_counter() - began))

    thread = threading.Thread(target=ask)
    thread.start()
    try:
        yield times
    finally:
        enough.set()
        thread.join()


def formed(load: Program, size: int, after: int) -> Event:
    return load.event("formed", lambda e: e["world_size"] == size and e["generation"] > after)


def tail(times: list[float]) -> str:
    ordered = sorted(times)
    return f"{median(times):.0f} / {ordered[len(times) * 99 // 100]:.0f} / {ordered[-1]:.0f}"


def measure(size: int, deaths: int, seconds: int) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as scratch, Cluster(Path(scratch, "state")) as cluster:
        load = cluster.start(
            str(BUILD / "bench/control-load"), cluster.address, size, SLOTS_PER_NODE
        )
        while sum(node["slots"] for node in cluster.status()["nodes"]) < size:
            time.sleep(0.1)
        keys = {"command": ["simulated"], "recovery": "in_place", "working_dir": "."}
        job_file = Path(scratch, "job.yaml")
        job_file.write_text(json.dumps(keys | {"workers": {"min": 1, "max": size}}))
        job = cluster.submit(job_file)
        whole = formed(load, size, 0)
        # One watcher reads all the time, and one never again.
        watch, stuck = cluster.watch(job), cluster.watch(job)
        stuck.event("step")
        stuck.signal(signal.SIGSTOP)

        recoveries = []
        pid = cluster.coordinator.process.pid
        before = [processor_seconds(process) for process in (pid, load.process.pid)]
        with asking(cluster, "status") as disturbed:
            for _ in range(deaths):
                time.sleep(BETWEEN_DEATHS)
                load.signal(signal.SIGUSR1)
                recoveries.append(formed(load, size - 1, whole["generation"]))
                whole = formed(load, size, recoveries[-1]["generation"])
        used = processor_seconds(pid)
        own, simulated = used - before[0], processor_seconds(load.process.pid) - before[1]
        with asking(cluster, "status") as brief, asking(cluster, "status", job) as full:
            time.sleep(seconds)
        used = processor_seconds(pid) - used

        reasons = watch.events().values("generation", "reason")
        mistakes = [reason for reason in reasons if "silent" in reason or "gone" in reason]
        return {
            "nodes": str(len(cluster.status()["nodes"])),
            "death to new ranks, ms": spread([r["ranks_ms"] for r in recoveries], 0),
            "death to new group, ms": spread([r["group_ms"] for r in recoveries], 0),
            "the simulation's CPU share": f"{simulated / (own + simulated):.0%}",
            "store calls per group": str(whole["store_calls"]),
            "store MB per group": f"{whole['store_bytes'] / 1e6:.2f}",
            "status, ms": tail(brief),
            "status JOB, ms": tail(full),
            "status amid deaths, ms": tail(disturbed),
            "dropped by mistake": str(len(mistakes)),
            "members at the end": str(cluster.status(job)["world_size"]),
            "quiet load, % of a core": f"{100 * used / seconds:.0f}",
            "peak memory, MB": f"{memory_mb(pid, 'VmHWM'):.0f}",
        }


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench control", description=__doc__)
    parser.add_argument("--trainers", type=positive, nargs="+", default=[410, 1024, 2048, 4096])
    parser.add_argument("--deaths", type=positive, default=7)
    parser.add_argument(
        "--seconds",
        type=positive,
        default=300,
        help="the quiet time after the deaths; a tenth of it for all but the largest size",
    )
    arguments = parser.parse_args()
    if min(arguments.trainers) < 2:
        parser.error("a death takes two trainers")
    columns = [
        measure(
            size,
            arguments.deaths,
            arguments.seconds if size == max(arguments.trainers) else -(-arguments.seconds // 10),
        )
        for size in arguments.trainers
    ]
    print_row("trainers", map(str, arguments.trainers))
    for label in columns[0]:
        print_row(label, (column[label] for column in columns))
    print("The times of `status` are the whole command's: median / 99th percentile / longest.")


if __name__ == "__main__":
    main()
