"""Collects the kernel's, Python's and a debugger's stacks of hung processes."""

import contextlib
import faulthandler
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import processes
from .check import Hung, deadline, until

_PYTHON_SECONDS = 2
_DEBUGGER_SECONDS = 45


def _file_name(pid: int) -> str:
    return f"stacks-{pid}"


def enable() -> None:
    """Lets `dump` see the Python stacks of this process and its forks, from the check's folder."""

    def register() -> None:
        descriptor = os.open(_file_name(os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.register(signal.SIGUSR1, descriptor)

    register()
    os.register_at_fork(after_in_child=register)
    faulthandler.enable()


def dump(pids: list[int], folder: Path) -> dict[str, str]:
    """Returns each process's stacks, by a title for the report. It leaves the processes stopped."""
    kernel = {pid: _from_kernel(pid) for pid in pids}
    files = {pid: path for pid in pids if (path := folder / _file_name(pid)).exists()}
    processes.send(files, signal.SIGUSR1)
    # The main thread's stack comes last, down to its module. A frozen process does not answer.
    with contextlib.suppress(Hung), deadline(_PYTHON_SECONDS, "the stacks"):
        until(lambda: all("in <module>" in _read(path) for path in files.values()))
    # A worker would otherwise replace the trainer that a debugger holds.
    processes.send(pids, signal.SIGSTOP)
    # A debugger takes ten seconds to read PyTorch's symbols, which a data loader is not worth.
    debugged = [pid for pid in pids if int(processes.status(pid).get("PPid", 0)) not in files]
    with ThreadPoolExecutor(len(debugged) or 1) as pool:
        native = dict(zip(debugged, pool.map(_from_debugger, debugged), strict=True))
    python = {pid: _read(path) for pid, path in files.items()}
    views = (kernel, python, native)
    return {f"stacks of {pid}": "\n\n".join(v[pid] for v in views if pid in v) for pid in pids}


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").replace("\0", " ").strip()
    except OSError:
        return ""


def _from_kernel(pid: int) -> str:
    lines = [_read(Path(f"/proc/{pid}/cmdline"))]
    with contextlib.suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            lines.append(f"{task.name} {_read(task / 'comm')}: {_read(task / 'wchan')}")
            lines += [f"    {frame}" for frame in _read(task / "stack").splitlines()]
    return "\n".join(lines)


def _from_debugger(pid: int) -> str:
    debugger = shutil.which("gdb") or shutil.which("cuda-gdb")
    if debugger is None:
        return "Native stacks need gdb or cuda-gdb on the PATH."
    flags = ("--batch", "--nx", "-ex", "thread apply all backtrace 40")
    try:
        return subprocess.run(
            [debugger, *flags, "--pid", str(pid)],
            env=os.environ | {"DEBUGINFOD_URLS": ""},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_DEBUGGER_SECONDS,
        ).stdout.decode(errors="replace")
    except subprocess.TimeoutExpired as late:
        return f"{(late.stdout or b'').decode(errors='replace')}\n{late}"
