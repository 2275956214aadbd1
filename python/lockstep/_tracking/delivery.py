"""Feeds one tracker with the job's events, on a thread of its own."""

import threading
import time
from collections.abc import Iterable
from typing import Protocol

from .. import _native
from .writer import Row, Writer

# The leader reports its steps about this often. All times are in seconds.
_INTERVAL = 0.25
_LONGEST_RETRY_DELAY = 30
_LONGEST_CAUSE = 500


class Job(Protocol):
    """What a delivery needs of the job. Any thread may call it."""

    def leads(self) -> bool: ...
    def place(self) -> tuple[str, str, int]: ...
    def read(self, since: int) -> list[_native.Event] | None: ...
    def acknowledge(self) -> None: ...
    def warn(self, message: str) -> None: ...


class Delivery:
    """Writes to the tracker while this trainer leads, and tries again whenever that fails."""

    def __init__(self, name: str, writer: Writer, job: Job) -> None:
        self.name = name
        self.seq = 0
        """The tracker has the job's events up to this one."""
        self._writer, self._job = writer, job
        self._is_open = self._has_failed = self._finished = False
        self._delivered_before = 0
        self._advanced_at = 0.0
        self._ending = threading.Event()
        self._problem: str | None = None
        self._thread = threading.Thread(target=self._run, name="lockstep-tracker", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def request_end(self, finished: bool) -> None:
        """Has the thread write what is left, and close the tracker."""
        self._finished, self._advanced_at = finished, time.monotonic()
        self._ending.set()

    def await_end(self, patience: float) -> str | None:
        """Waits for as long as the tracker advances. Returns why it lacks events, if it does."""
        while self._thread.is_alive() and self._thread is not threading.current_thread():
            if time.monotonic() > self._advanced_at + patience:
                return f"it has made no progress for {patience:g} s" if self._job.leads() else None
            self._thread.join(_INTERVAL)
        return self._problem

    def _run(self) -> None:
        delay = _INTERVAL
        while True:
            ending = self._ending.is_set()
            try:
                self._take_turn(ending)
                self._problem, delay = None, _INTERVAL
            except Exception as error:
                self._on_failure(error)
                delay = min(2 * delay, _LONGEST_RETRY_DELAY)
            if ending:
                return
            self._ending.wait(delay)

    def _take_turn(self, ending: bool) -> None:
        leads = self._job.leads()
        if leads and not self._is_open:
            run, job, delivered = self._job.place()
            self._delivered_before = max(delivered, self.seq)
            self.seq = self._writer._open(run, job, self._delivered_before)
            self._is_open, self._advanced_at = True, time.monotonic()
        while leads and not self._write_page() and ending:
            leads = self._job.leads()
        if self._is_open and (ending or not leads):
            self._is_open = False
            self._writer._close(leads and self._finished)

    def _write_page(self) -> bool:
        """Returns whether the tracker had all events already."""
        events = self._job.read(self.seq)
        if events is None:
            time.sleep(_INTERVAL)
        if not events:
            return events is not None
        first = max(self.seq, self._delivered_before)
        new = [event.seq for event in events if event.seq > first]
        if new and new[-1] - first > len(new):
            self._job.warn(
                f"the tracker {self.name} fell so far behind that the coordinator has dropped some "
                "of its steps"
            )
        if rows := _rows(events):
            self._writer._write(rows)
        self.seq, self._advanced_at = events[-1].seq, time.monotonic()
        self._job.acknowledge()
        return False

    def _on_failure(self, error: Exception) -> None:
        self._is_open = False
        self._writer._drop()
        cause = str(error) if type(error) is RuntimeError else f"{type(error).__name__}: {error}"
        self._problem = cause[:_LONGEST_CAUSE]
        if not self._has_failed:
            self._job.warn(
                f"the tracker {self.name} has failed; training goes on, and its steps will be sent "
                f"again. The cause: {self._problem}"
            )
        self._has_failed = True


def _rows(events: Iterable[_native.Event]) -> list[Row]:
    """Joins the events of each step, unless they give a figure twice."""
    rows: list[Row] = []
    for event in events:
        figures = event.figures
        if not figures and not event.rewinds:
            continue
        earlier = rows[-1].figures if figures and rows and rows[-1].step == event.step else {}
        if earlier and earlier.keys().isdisjoint(figures):
            figures = rows.pop().figures | figures
        rows.append(Row(event.step, figures, event.time, event.seq))
    return rows
