"""Parses the command line of `lockstep selftest`, and cleans up after a signal."""

import argparse
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from . import figures, processes, recovers, runner, works
from .machine import Machine, NoGpu
from .report import Report

PARTS = {"works": works.CHECKS, "recovers": recovers.CHECKS, "figures": figures.CHECKS}
_STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)


def _interrupt(number: int, _: object) -> NoReturn:
    # A second signal must not cut the clean-up short.
    for each in _STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    raise KeyboardInterrupt(number)


def main(programs: Path, arguments: Sequence[str]) -> int:
    """Returns the exit status. `programs` is the folder of Lockstep's programs."""
    parser = argparse.ArgumentParser(prog="lockstep selftest")
    parser.add_argument("part", nargs="?", choices=list(PARTS))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    parts = {options.part: PARTS[options.part]} if options.part else PARTS
    name = f"lockstep-selftest-{options.part or 'all'}-{time.strftime('%Y%m%d-%H%M%S')}.txt"
    try:
        machine = Machine.with_gpus() if options.device == "cuda" else Machine()
        report = Report(Path.cwd() / name, machine.versions(), as_json=options.json)
    except NoGpu as error:
        print(f"lockstep: {error}", file=sys.stderr)
        return 1
    except OSError as error:
        print(f"lockstep: cannot write the report ({error}); go to another folder", file=sys.stderr)
        return 1

    # Under nohup, SIGHUP stays ignored.
    handled = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, _interrupt) for number in handled}
    try:
        runner.run(parts, machine, programs, report)
        status = 0 if report.passed else 1
    except KeyboardInterrupt as interrupt:
        # The signal may have come while a process was being started, or a sandbox closed.
        processes.kill(processes.with_descendants([os.getpid()])[1:])
        status = 128 + interrupt.args[0]
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    report.finish(passed=status == 0)
    return status
