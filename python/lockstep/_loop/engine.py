"""Owns the native loop: lets one thread call it at a time, and closes it before Python exits."""

import collections
import dataclasses
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from .. import _interpreter, _native

_P = ParamSpec("_P")
_T = TypeVar("_T")


@dataclasses.dataclass
class LoopStatus:
    """Where the user's code is within its loops.

    The driver writes it. It is an object of its own so that the native loop's callbacks and the
    exit handlers can read it without keeping the Engine alive.
    """

    in_loop: bool = False
    """The loop has begun, and has not ended with a final checkpoint."""
    open_body: _interpreter.LoopExitDetector | None = None
    """While a body is running, this is the detector of the iterator that gave its step."""
    has_stepped: bool = False
    """The current loop over steps has yielded at least one."""
    awaits_step: bool = False
    """The engine is computing the next step, and may load another trainer's state meanwhile."""
    stop_requested: bool = False
    steps_begun: int = 0
    """This trainer has begun so many bodies."""


class EngineLock:
    """Serializes calls into the native loop. Any thread may use it.

    The "loop thread" is the one that last used `call`, which is the one that runs the user's loop.
    """

    def __init__(self) -> None:
        # The lock is reentrant because the loss function runs within a call, and may make another.
        self._lock = threading.RLock()
        self._deferred: collections.deque[Callable[[], None]] = collections.deque()
        self._loop_thread: int | None = None

    def call(self, function: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Makes a call for the loop thread, after waiting for any other thread's call to end."""
        self._loop_thread = threading.get_ident()
        with self._lock:
            result = function(*args, **kwargs)
        self._run_deferred()
        return result

    def call_or_refuse(self, name: str, function: Callable[[], _T]) -> _T:
        """Makes a call that must have the same place in every trainer's loop, and so cannot wait.

        It fails the job if another thread than the loop thread finds the engine busy.
        """
        if not self._lock.acquire(blocking=threading.get_ident() == self._loop_thread):
            _native.refuse(
                f"{name} was called while another thread ran the loop; call it from that one"
            )
        try:
            return function()
        finally:
            self._lock.release()
            self._run_deferred()

    def call_or_defer(self, function: Callable[[], None]) -> None:
        """Makes the call at once if it can, and otherwise when the engine's current call ends.

        Only the loop thread may block here. The engine may be waiting for any other thread, such
        as one that runs a backward hook.
        """
        if threading.get_ident() == self._loop_thread:
            self.call(function)
        else:
            self._deferred.append(function)
            self._run_deferred()

    def call_last(self, function: Callable[[], None]) -> None:
        """Drops the deferred calls, and makes a final one.

        It gives up if a daemon thread is still in the engine, as that thread may never return.
        """
        if self._lock.acquire(timeout=1):
            try:
                self._deferred.clear()
                function()
            finally:
                self._lock.release()

    def _run_deferred(self) -> None:
        while self._deferred and self._lock.acquire(blocking=False):
            try:
                if self._deferred:
                    self._deferred.popleft()()
            finally:
                self._lock.release()


class Engine:
    """The native loop and its lock. The Run and its live iterators share one.

    The native loop is closed when this object is freed, or else at exit, because its threads must
    end before the interpreter does. So nothing that the native loop holds may refer to this object
    or to the Run, which could then never be freed.
    """

    def __init__(
        self, loop: _native.Loop, status: LoopStatus, before_close: Callable[[], None]
    ) -> None:
        self.loop = loop
        self.lock = EngineLock()
        warns_at_exit = (
            _native.has_worker() and threading.current_thread() is threading.main_thread()
        )
        weakref.finalize(
            self, _close, loop, self.lock, status, before_close, warns=not warns_at_exit
        )
        if warns_at_exit:
            _warn_at_exit(status)


def _close(
    loop: _native.Loop,
    lock: EngineLock,
    status: LoopStatus,
    before_close: Callable[[], None],
    *,
    warns: bool,
) -> None:
    if loop.closed():
        return
    if warns:
        _warn_if_unfinished(status)
    try:
        before_close()
    finally:
        lock.call_last(loop.close)


def _warn_at_exit(status: LoopStatus) -> None:
    """Schedules the warning for the one moment at which the worker can make use of it.

    The worker takes the line before the warning for the script's message to sys.exit(). So the
    warning must follow that message, and precede whatever the atexit handlers print.
    """
    trainer_pid = os.getpid()

    def warn() -> None:
        if os.getpid() == trainer_pid:  # DataLoader's workers inherit this call.
            _warn_if_unfinished(status)

    _interpreter.call_before_atexit_handlers(warn)


def _warn_if_unfinished(status: LoopStatus) -> None:
    # An uncaught exception needs no warning, as its traceback is printed.
    if status.in_loop and not _interpreter.is_failing():
        print(
            "lockstep: the loop was left without a final checkpoint: by an exception, or by "
            "`break` while a variable held its iterator, as in `steps = enumerate(run.steps(...))`"
            "; run.stop() ends a loop of any shape",
            file=sys.stderr,
        )
