"""Connects a Run to its trackers."""

import os
import sys
import threading
from collections.abc import Iterable
from typing import Any

from .. import _interpreter, _native
from .._arguments import to_utf8
from .._loop.engine import LoopStatus
from .._state.parts import Stateful
from .delivery import Delivery
from .writer import FunctionWriter, ProcessWriter, TrackerFunction, Writer

Tracker = Writer | TrackerFunction

_KEY = "tracker_run"
# At its exit, the leader waits this many seconds for a tracker that makes no progress. It waits
# less if it has failed, since it is then to be replaced.
_PATIENCE, _PATIENCE_AFTER_FAILURE = 60, 5


class Tracking:
    """Starts and ends the deliveries, and keeps the id of the trackers' run in the state.

    That id is the id of the job that began the run, so it is the same after a rollback to step 0.
    A job that resumes in the same checkpoint folder takes it over.
    """

    def __init__(self, trackers: Iterable[Tracker], status: LoopStatus) -> None:
        if not isinstance(trackers, Iterable) or isinstance(trackers, str):
            _native.refuse("`trackers` is a list, such as [lockstep.trackers.TensorBoard('runs')]")
        self._deliveries = [Delivery(*_named_writer(tracker), self) for tracker in trackers]
        self._status = status
        self._run: dict[str, str] = {}
        # The lock keeps the deliveries out of the native loop once that is about to be closed.
        self._lock = threading.RLock()
        self._native: tuple[_native.Loop, _native.EventFeed] | None = None

    def begin(self, loop: _native.Loop) -> None:
        """Call this when the loop has been opened, before any state is loaded."""
        if not self._deliveries:
            return
        feed = loop.event_feed()
        self._native, self._job = (loop, feed), feed.job()
        self._run = {"id": self._job, "folder": os.environ.get("LOCKSTEP_CHECKPOINT_DIR", "")}
        self.acknowledge()
        for delivery in self._deliveries:
            delivery.start()

    def end(self) -> None:
        """Delivers what is left. Call this before the native loop is closed."""
        if self._native is None:
            return
        failed = self._status.in_loop or _interpreter.is_failing()
        for delivery in self._deliveries:
            delivery.request_end(finished=not failed)
        for delivery in self._deliveries:
            if problem := delivery.await_end(_PATIENCE_AFTER_FAILURE if failed else _PATIENCE):
                print(
                    f"lockstep: warning: the tracker {delivery.name} may lack the last steps: "
                    f"{problem!r}",
                    file=sys.stderr,
                )
        with self._lock:
            self._native = None

    def carried_by(self, carrier: Stateful) -> Stateful:
        """Adds the id to another's state, so that a job may gain or lose trackers on resuming."""
        self._carrier = carrier
        return self

    def state_dict(self) -> dict[str, Any]:
        return {**self._carrier.state_dict(), **({_KEY: self._run} if self._run else {})}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        run = state.pop(_KEY, None)
        self._carrier.load_state_dict(state)
        if not run or not self._run:
            return
        # A job that branches off, with --fresh or into another folder, is another run. So is one
        # without a worker.
        is_fresh = os.environ.get("LOCKSTEP_FRESH") == "1"
        if self._status.awaits_step or (
            run["folder"] == self._run["folder"] != "" and not is_fresh
        ):
            self._run = run

    # The deliveries' threads call the rest.

    def leads(self) -> bool:
        with self._lock:
            if self._native is None:
                return False
            loop, feed = self._native
            # Until it has had the job's state, a trainer may have the wrong id.
            return (self._status.steps_begun > 0 or loop.holds_state()) and feed.leads()

    def place(self) -> tuple[str, str, int]:
        with self._lock:
            return self._run["id"], self._job, self._native[1].delivered() if self._native else 0

    def read(self, since: int) -> list[_native.Event] | None:
        with self._lock:
            return self._native[1].read(since) if self._native else None

    def acknowledge(self) -> None:
        with self._lock:
            if self._native:
                self._native[1].acknowledge(min(delivery.seq for delivery in self._deliveries))

    def warn(self, message: str) -> None:
        with self._lock:
            if self._native:
                self._native[0].warn(to_utf8(message))


def _named_writer(tracker: object) -> tuple[str, Writer]:
    if isinstance(tracker, Writer):
        return type(tracker).__name__, ProcessWriter(tracker)
    if not callable(tracker) or isinstance(tracker, type):
        _native.refuse(
            f"{tracker!r} is no tracker; give an object from lockstep.trackers, or a function that "
            "takes a step and a dict of figures"
        )
    return f"`{getattr(tracker, '__name__', type(tracker).__name__)}`", FunctionWriter(tracker)
