"""Tracks the loops that are running in the main thread. A rewritten script calls in here."""

import collections
import itertools
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from . import followed

# These flags say what a loop's source shows: that it is a generator's, or that it may train.
YIELDS, LOOKS_LIKE_TRAINING = 1, 2
# A `while` loop runs over this.
FOREVER = itertools.repeat(())
# The pulls of this many iterators are remembered, which also keeps those alive.
_COUNTED_ITERATORS = 64


class Loop:
    """One execution of a loop statement, which is called its *site*."""

    def __init__(self, site: str, flags: int) -> None:
        self.site = site
        self.flags = flags
        self.iterator: Iterator[Any] = FOREVER
        # This many iterations have begun.
        self.count = 0
        # This many loops of each site have begun within the present iteration.
        self.entered: dict[str, int] = {}
        # This many loops of the same site came before this one, within the enclosing iteration.
        self.occurrence = 0
        # The optimizers have taken this many steps within the loop.
        self.steps = 0


class Observer(Protocol):
    def on_entry(self, loop: Loop) -> None:
        """The loop has no iterator yet."""

    def on_top(self, loop: Loop) -> None:
        """The loop is about to ask for an item. The observer may replace its iterator."""

    def on_exit(self, loop: Loop) -> None: ...


observer: Observer | None = None
# The script names its loops itself, through lockstep.keep().
only_named = False
# This stands for the script as a whole, around its outermost loops.
root = Loop("", 0)
# These are the running loops that do not yield, outermost first.
stack: list[Loop] = []
# These are the loops that yield, by the id of their generator's frame.
in_generators: dict[int, list[Loop]] = {}
# These are the iterators that have given items outside a running loop, with the number of those.
pulls: collections.OrderedDict[int, tuple[object, int]] = collections.OrderedDict()

_main_thread = threading.get_ident()


def _forget_in_fork() -> None:
    global observer
    observer = None


os.register_at_fork(after_in_child=_forget_in_fork)


def is_compiling() -> bool:
    """Returns whether torch.compile is tracing the caller. This is replaced once torch is there."""
    return False


def _is_watched() -> bool:
    return not is_compiling() and observer is not None and threading.get_ident() == _main_thread


def over(site: str, flags: int, iterable: Iterable[Any]) -> Iterable[Any]:
    if not _is_watched() or observer is None:
        return iterable
    if flags & YIELDS:
        return _run_in_generator(Loop(site, flags), iter(iterable))
    return iterable if only_named else _run(Loop(site, flags), iterable, observer)


def delegate(site: str, iterable: Iterable[Any]) -> Iterable[Any]:
    """Makes a loop of a `yield from`, unless that has more to pass on than calls of next()."""
    if not _is_watched() or hasattr(iterable, "send"):
        return iterable
    iterator = iter(iterable)
    return (
        iterator if hasattr(iterator, "close") else _run_in_generator(Loop(site, YIELDS), iterator)
    )


def is_delegation(iterator: object) -> bool:
    return getattr(iterator, "gi_code", None) is _run_in_generator.__code__


def named(site: str, iterable: Iterable[Any]) -> Iterable[Any]:
    return _run(Loop(site, 0), iterable, observer) if observer else iterable


def _run(loop: Loop, iterable: Iterable[Any], told: Observer) -> Iterator[Any]:
    entered = (stack[-1] if stack else root).entered
    loop.occurrence = entered.get(loop.site, 0)
    entered[loop.site] = loop.occurrence + 1
    stack.append(loop)
    # CPython closes this generator as soon as its `for` statement is left, in whatever way.
    try:
        told.on_entry(loop)
        loop.iterator = iter(iterable)
        while True:
            told.on_top(loop)
            try:
                item = [next(loop.iterator)]
            except StopIteration:
                return
            loop.count += 1
            loop.entered.clear()
            # The script alone decides how long an item lives.
            yield item.pop()
    finally:
        stack.remove(loop)
        if loop.iterator is iterable and iterable is not FOREVER:
            set_pulls(iterable, pulled(iterable) + loop.count)
        told.on_exit(loop)


def _run_in_generator(loop: Loop, iterator: Iterator[Any]) -> Iterator[Any]:
    frame = id(sys._getframe(1))
    running = in_generators.setdefault(frame, [])
    running.append(loop)
    loop.iterator = iterator
    del iterator  # A restore may replace it.
    try:
        while True:
            try:
                item = [next(loop.iterator)]
            except StopIteration:
                return
            loop.count += 1
            yield item.pop()
    finally:
        running.remove(loop)
        if not running and in_generators.get(frame) is running:
            del in_generators[frame]


def pulled(iterator: object) -> int:
    return pulls.get(id(iterator), (None, 0))[1]


def set_pulls(iterator: object, count: int) -> None:
    # A DataLoader's iterator counts for itself, and must not outlive the script's use of it.
    if "_num_yielded" in getattr(iterator, "__dict__", ()) or followed.is_generator(iterator):
        return
    pulls[id(iterator)] = (iterator, count)
    pulls.move_to_end(id(iterator))
    if len(pulls) > _COUNTED_ITERATORS:
        pulls.popitem(last=False)


def count_pull(iterator: Iterator[Any]) -> Iterator[Any]:
    if _is_watched():
        set_pulls(iterator, pulled(iterator) + 1)
    return iterator


class Cycle:
    """Does what `itertools.cycle` does, with its state in plain sight."""

    def __init__(self, iterable: Iterable[Any], /) -> None:
        self.source: Any = iter(iterable)
        self.items: list[Any] = []
        self.count = 0

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:  # noqa: ANN401
        if self.source is not None:
            try:
                self.items.append(next(count_pull(self.source)))
            except StopIteration:
                self.source = None
        if not self.items:
            raise StopIteration
        self.count += 1
        return self.items[(self.count - 1) % len(self.items)]


def stand_in(function: object) -> object:
    return Cycle if function is itertools.cycle and _is_watched() else function
