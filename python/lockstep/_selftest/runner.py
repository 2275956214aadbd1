"""Runs each check in a sandbox of its own, under a deadline."""

import contextlib
import shutil
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from . import stacks
from .check import Failed, Figure, Findings, Hung, Skipped, deadline
from .machine import Machine
from .report import Report, Result
from .sandbox import Sandbox

Check: TypeAlias = Callable[[Sandbox], Findings]

# On GPUs a part ends within ten minutes even if all its checks hang. A rehearsal may have two busy
# cores for everything.
CHECK_SECONDS = {"cuda": 120, "cpu": 300}
PART_SECONDS = {"cuda": 480, "cpu": 1200}


def run(
    parts: Mapping[str, Sequence[Check]], machine: Machine, programs: Path, report: Report
) -> None:
    with tempfile.TemporaryDirectory(prefix="lockstep-", ignore_cleanup_errors=True) as scratch:
        for part, checks in parts.items():
            end = time.monotonic() + PART_SECONDS[machine.device]
            for check in checks:
                result = Result(f"{part}.{check.__name__}")
                seconds = min(CHECK_SECONDS[machine.device], end - time.monotonic())
                sandbox = Sandbox(machine, programs, Path(tempfile.mkdtemp(dir=scratch)))
                try:
                    with contextlib.closing(sandbox):
                        _run_check(check, sandbox, seconds, result)
                finally:
                    result.logs |= sandbox.logs()
                    shutil.rmtree(sandbox.folder, ignore_errors=True)
                    report.add(result)


def _run_check(check: Check, sandbox: Sandbox, seconds: float, result: Result) -> None:
    began = time.monotonic()
    result.state = "failed"
    try:
        if seconds <= 0:
            raise Skipped("the checks before it have used up the part's time")
        with deadline(seconds, "the result"):
            for finding in check(sandbox):
                if isinstance(finding, Figure):
                    result.figures.append(finding)
                else:
                    result.remarks.append(finding)
        result.state = "ok"
    except Skipped as reason:
        result.state = "skipped"
        result.remarks.append(str(reason))
    except KeyboardInterrupt:
        result.remarks.append("it was interrupted")
        raise
    except Exception as error:
        result.remarks.append(str(error) if isinstance(error, Failed) else repr(error))
        result.logs["where the check was"] = traceback.format_exc()
        if isinstance(error, Hung):
            result.logs |= stacks.dump(sandbox.pids(), sandbox.folder)
    finally:
        result.seconds = time.monotonic() - began
