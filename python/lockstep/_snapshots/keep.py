"""Lets a script name its state and its loop, where --snapshots would have to find them."""

import atexit
import builtins
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from . import loops, worker

if TYPE_CHECKING:
    from .session import Session

T = TypeVar("T")


class Kept:
    """What `keep` returns. A restarted script's loops over these go on where they were."""

    def __init__(self, session: "Session | None") -> None:
        self._session = session

    def epochs(self, count: int) -> Iterable[int]:
        """Yields what `range(count)` would."""
        return _loops().named("epochs", range(count)) if self._session else range(count)

    def batches(self, batches: Iterable[T]) -> Iterable[T]:
        """Yields the training batches, or the steps' numbers. Snapshots fall between two of them.

        All ranks must take the same number.
        """
        return self._counting_steps(self._session, batches) if self._session else batches

    def _counting_steps(self, session: "Session", batches: Iterable[T]) -> Iterator[T]:
        for batch in _loops().named("batches", batches):
            session.count_step()
            yield batch


def _loops() -> Any:  # noqa: ANN401
    """With --snapshots, the launcher has loaded a copy of this package, and started a session."""
    return getattr(builtins, "__lockstep__", loops)


def keep(**state: object) -> Kept:
    """Has Lockstep keep snapshots of the given objects, and restores them if it has one.

    Models, optimizers, schedulers, tensors, dicts, lists and instances of your own classes are
    changed in place. The global random generators are kept too. Without Lockstep, nothing is kept.
    """
    for name, value in state.items():
        if isinstance(value, int | float | str | bytes | tuple | None):
            raise TypeError(f"keep() cannot change {name} in place; put it into a dict or a list")
    if not worker.is_available():
        return Kept(None)
    # This starts the launcher's session, if there is a launcher.
    import torch  # noqa: F401

    if _loops().observer is None:
        from .automatic import connect
        from .session import Session

        atexit.register(_check_at_exit, Session(*connect(), 0, dict))
    session: Session = _loops().observer
    if _loops().only_named or _loops().stack:
        raise RuntimeError("call keep() once, outside any loop, and give it all of the state")
    session.keep_only(state)
    return Kept(session)


def _check_at_exit(session: "Session") -> None:
    if session.resume is not None and not hasattr(sys, "last_value") and loops.observer is session:
        session.on_end()
