"""Makes a trainer's uncaught exception, or its stacks when it hangs, reach the job's owner."""

import faulthandler
import os
import sys
import traceback
from types import TracebackType

from . import _native
from ._arguments import to_utf8


def install() -> None:
    """Installs the process-wide hooks, unless the script was started without a worker."""
    if _native.has_worker():
        _report_uncaught_exceptions()
        _print_stacks_on_hang()


def _report_uncaught_exceptions() -> None:
    print_exception, trainer_pid = sys.excepthook, os.getpid()

    def hook(kind: type[BaseException], error: BaseException, stack: TracebackType | None) -> None:
        # Printing comes first, as the report may end the job and this process with it.
        print_exception(kind, error, stack)
        # A fork is no trainer, and the engine has already reported its own errors.
        if os.getpid() != trainer_pid or isinstance(error, _native.Error):
            return
        # DataLoader puts its worker's traceback into the message, with the cause on the last line.
        first, *rest = "".join(traceback.format_exception_only(error)).strip().splitlines()
        cause = " ... ".join([first, *rest[-1:]])
        _native.report_failure(
            to_utf8(cause), to_utf8("".join(traceback.format_exception(error)).rstrip())
        )

    sys.excepthook = hook


def _print_stacks_on_hang() -> None:
    # The script may replace sys.stderr, so this names the descriptor. Forks inherit the handler.
    faulthandler.register(_native.STACKS_SIGNAL, file=2, chain=True)
    _native.offer_stacks()
