"""What concerns the trainer's process as a whole, with or without a Run."""

import contextlib
import faulthandler
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from types import TracebackType

import torch

from . import _native


def device() -> torch.device:
    """The device of this trainer's slot. Move the model there before making a Run."""
    return torch.device(_native.device())


def once_per_node(prepare: Callable[[], object]) -> None:
    """Calls `prepare` in the first of the job's trainers on this node, while the others wait.

    If that one dies or raises, the next takes over. All must make these calls in one order.
    """
    _native.once_per_node(prepare)


@contextlib.contextmanager
def long_task(name: str, timeout: float | None = None) -> Iterator[None]:
    """Marks work within the loop that keeps the other trainers waiting, such as an upload.

    It is no hang however long it takes, unless it exceeds `timeout` seconds.
    """
    if timeout is not None and not timeout > 0:
        _native.refuse(f"a long task's timeout is {timeout}, but must be above 0 seconds")
    end = _native.begin_long_task(printable(str(name)), timeout or 0)
    try:
        yield
    finally:
        end()


def printable(text: str) -> str:
    """File names, for one, can hold what is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def warn_of_unfinished_loop() -> None:
    """An uncaught exception speaks for itself."""
    if not hasattr(sys, "last_value") and sys.exception() is None:
        print(
            "lockstep: the loop was left without a final checkpoint: by an exception, or by "
            "`break` while a variable held its iterator, as in `steps = enumerate(run.steps(...))`"
            "; run.stop() ends a loop of any shape",
            file=sys.stderr,
        )


def _report_uncaught_exceptions() -> None:
    print_exception, trainer = sys.excepthook, os.getpid()

    def hook(kind: type[BaseException], error: BaseException, stack: TracebackType | None) -> None:
        # Printing comes first, as the report may end the job and this process with it.
        print_exception(kind, error, stack)
        if os.getpid() != trainer or isinstance(error, _native.Error):
            return
        # Of an exception in a loading worker, the last line is the one that matters.
        first, *rest = "".join(traceback.format_exception_only(error)).strip().splitlines()
        cause = " ... ".join([first, *rest[-1:]])
        _native.report_failure(
            printable(cause), printable("".join(traceback.format_exception(error)).rstrip())
        )

    sys.excepthook = hook


def _offer_stacks() -> None:
    """The script may replace sys.stderr, so this names the descriptor. Forks inherit it."""
    faulthandler.register(_native.STACKS_SIGNAL, file=2, chain=True)
    _native.offer_stacks()


if _native.has_worker():
    _report_uncaught_exceptions()
    _offer_stacks()
