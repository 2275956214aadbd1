"""Lets a script name its state and its loop, where --snapshots would have to find them."""

import atexit
import builtins
import gc
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from . import loops, worker
from .scopes import Scope

if TYPE_CHECKING:
    from .session import Session

T = TypeVar("T")


class Kept:
    """What `keep` returns. A restarted script's loops over these go on where they were."""

    def __init__(self, session: "Session | None") -> None:
        self._session = session

    def epochs(self, count: int) -> Iterable[int]:
        """Yields what `range(count)` would."""
        return loops.over("epochs", 0, range(count)) if self._session else range(count)

    def batches(self, batches: Iterable[T]) -> Iterable[T]:
        """Yields the training batches, or the steps' numbers. Snapshots fall between two of them.

        All ranks must take the same number.
        """
        if self._session is None:
            return batches
        return self._counting_steps(self._session, batches)

    def _counting_steps(self, session: "Session", batches: Iterable[T]) -> Iterator[T]:
        for batch in loops.over("batches", 0, batches):
            session.on_step()
            yield batch


_is_keeping = False


def keep(**state: object) -> Kept:
    """Has Lockstep keep snapshots of the given objects, and restores them if it has one.

    Models, optimizers, schedulers, tensors, dicts, lists and instances of your own classes are
    changed in place. The global random generators are kept too. Without Lockstep, nothing is kept.
    """
    global _is_keeping
    for name, value in state.items():
        if isinstance(value, int | float | str | bytes | tuple | None):
            raise TypeError(f"keep() cannot change {name} in place; put it into a dict or a list")
    # With --snapshots, everything is kept already.
    if not worker.is_available() or hasattr(builtins, "__lockstep__"):
        return Kept(None)
    if _is_keeping:
        raise RuntimeError("keep() can be called only once; give it all of the state")
    _is_keeping = True

    from .automatic import connect
    from .session import Session

    scopes = {"kept": Scope(state | _wrappers(state))}
    session = Session(*connect(), 0, lambda: scopes)
    session.fix_baseline()
    if session.resume is not None:
        session.resume.restore_objects()
        atexit.register(_check_at_exit, session)
    return Kept(session)


def _wrappers(state: dict[str, Any]) -> dict[str, object]:
    """Finds the DDPs around the models, whose buckets are state too."""
    from torch.nn.parallel import DistributedDataParallel

    names = {id(value): name for name, value in state.items()}
    return {
        f"DDP of {names[id(found.module)]}": found
        for found in gc.get_objects()
        if issubclass(type(found), DistributedDataParallel) and id(found.module) in names
    }


def _check_at_exit(session: "Session") -> None:
    if session.resume is not None and not hasattr(sys, "last_value") and loops.observer is session:
        session.on_end()
