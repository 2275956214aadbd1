"""Finds and ends the processes below those that a check has started."""

import contextlib
import os
import signal
from collections.abc import Iterable
from pathlib import Path

from .check import Hung, deadline, until

_EXIT_SECONDS = 10


def status(pid: int | str) -> dict[str, str]:
    """Returns the fields of /proc/PID/status, or an empty dict if the process is gone."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    except OSError:
        return {}
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def is_alive(pid: int) -> bool:
    # A process is a zombie as soon as its first thread has ended, but the last frees its GPU.
    fields = status(pid)
    return bool(fields) and (not fields["State"].startswith("Z") or fields["Threads"] != "1")


def with_descendants(pids: Iterable[int]) -> list[int]:
    # Not every kernel has /proc/PID/task/TID/children.
    parents = {int(p.name): status(p.name).get("PPid") for p in Path("/proc").glob("[0-9]*")}
    found = list(pids)
    for pid in found:
        found += [child for child, parent in parents.items() if parent == str(pid)]
    return found


def send(pids: Iterable[int], number: signal.Signals) -> None:
    """Signals those of the processes that still exist."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def kill(pids: list[int]) -> None:
    """Kills the processes and waits for them. One that is stuck in a driver is left behind."""
    send(pids, signal.SIGKILL)
    with contextlib.suppress(Hung), deadline(_EXIT_SECONDS, "their exit"):
        until(lambda: not any(map(is_alive, pids)))
