"""What a check yields and raises, and how it waits."""

import contextlib
import dataclasses
import signal
import time
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeAlias

_POLL_SECONDS = 0.001


@dataclasses.dataclass(frozen=True)
class Figure:
    """A measurement."""

    name: str
    value: float
    unit: str
    target: float | None = None
    """The value should not exceed this. A missed target is shown, but fails no check."""

    @property
    def met(self) -> bool | None:
        return None if self.target is None else self.value <= self.target


# A check yields each figure and each remark once it has it, so a failure loses none of them.
Findings: TypeAlias = Iterator[Figure | str]


class Failed(Exception):
    """The result is wrong."""


class Hung(Failed):
    """A deadline has passed."""


class Skipped(Exception):
    """The check cannot run on this machine."""


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise Failed(complaint)


@contextlib.contextmanager
def deadline(seconds: float, awaited: str) -> Iterator[None]:
    """Raises Hung in the main thread, whatever that is blocked on. Deadlines may be nested."""

    def expire(*_: object) -> NoReturn:
        raise Hung(f"{awaited} did not come within {seconds:.0f} s")

    began = time.monotonic()
    outer_handler = signal.signal(signal.SIGALRM, expire)
    outer_seconds, _ = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        left = max(outer_seconds - (time.monotonic() - began), _POLL_SECONDS)
        signal.setitimer(signal.ITIMER_REAL, left if outer_seconds else 0)
        signal.signal(signal.SIGALRM, outer_handler)


def until(condition: Callable[[], object]) -> None:
    """Polls until the condition holds. Use it for what no program reports as an event."""
    while not condition():
        time.sleep(_POLL_SECONDS)
