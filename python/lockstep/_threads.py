"""Lets several threads call the engine, which takes one call at a time."""

import collections
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from . import _native

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Turns:
    def __init__(self) -> None:
        # The loss function runs within a call, and may make another.
        self._lock = threading.RLock()
        self._posted: collections.deque[Callable[[], None]] = collections.deque()
        self._loop_thread: int | None = None

    def take(self, call: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Waits for any other thread's call to end. It is for the thread that runs the loop."""
        self._loop_thread = threading.get_ident()
        with self._lock:
            result = call(*args, **kwargs)
        self._run_posted()
        return result

    def take_at_once(self, name: str, call: Callable[[], _T]) -> _T:
        """Refuses a call that must have the same place in every trainer's loop."""
        if not self._lock.acquire(blocking=threading.get_ident() == self._loop_thread):
            _native.refuse(
                f"{name} was called while another thread ran the loop; call it from that one"
            )
        try:
            return call()
        finally:
            self._lock.release()
            self._run_posted()

    def post(self, call: Callable[[], None]) -> None:
        """No other thread waits, since the engine may be waiting for it, as for a hook's."""
        if threading.get_ident() == self._loop_thread:
            self.take(call)
        else:
            self._posted.append(call)
            self._run_posted()

    def take_last(self, call: Callable[[], None]) -> None:
        """Leaves the call out if a daemon thread is still in the engine, as it may never return."""
        if self._lock.acquire(timeout=1):
            try:
                self._posted.clear()
                call()
            finally:
                self._lock.release()

    def _run_posted(self) -> None:
        while self._posted and self._lock.acquire(blocking=False):
            try:
                if self._posted:
                    self._posted.popleft()()
            finally:
                self._lock.release()
