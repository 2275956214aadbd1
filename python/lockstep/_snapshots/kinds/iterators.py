"""The kinds for running loops and for iterators."""

from __future__ import annotations

import collections
import gc
import inspect
import itertools
import time
from typing import TYPE_CHECKING

import torch

from .. import followed, loaders, loops
from ..record import Live, Node, Value, references
from ..scopes import FrameScope
from ..values import Lost, find_class, name_of
from .base import ABSENT, LIBRARY, Aim, Depth, Kind

if TYPE_CHECKING:
    from ..capture import Capture
    from ..restore import Restore

_FACTORIES: dict[str, Live] = {f.__name__: f for f in (iter, reversed, enumerate, zip, map, filter)}
_EXAMPLES: tuple[Live, ...] = (
    [],
    (),
    range(0),
    {},
    {}.values(),
    {}.items(),
    collections.OrderedDict(),
    set(),
    "",
    "é",
)
BUILTIN_ITERATORS = {enumerate, zip, map, filter, reversed, type(reversed([]))}
BUILTIN_ITERATORS |= {type(iter(example)) for example in _EXAMPLES}
# A generator gets this many seconds to come to the `yield` at which it stood.
_TIME_TO_DRIVE = 300


def _is_wanted(live: Live, restore: Restore) -> bool:
    """Returns whether this restore is to move the iterator."""
    return restore.aim is Aim.EXACT or (restore.aim is Aim.LOOPS and id(live) in restore.taken)


def _wraps_replayed(value: Value, restore: Restore) -> bool:
    nodes = restore.record.nodes
    inner = [
        item for n in references(value) if nodes[n].kind == "iterator" for item in nodes[n].items
    ]
    is_replayed = (nodes[n].kind == "replayed" for item in inner for n in references(item))
    return any(is_replayed) or any(_wraps_replayed(item, restore) for item in inner)


class RunningLoop(Kind):
    """`meta` is the class, the site, and the counts of iterations and of steps."""

    name = "loop"
    reuses_originals = True

    def fields(self, live: Live) -> dict[str, Live]:
        return {} if live.iterator is loops.FOREVER else {"iterator": live.iterator}

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        if capture.depth == Depth.BASELINE:
            return self.bare_node(live, None, live.site)
        capture.taken[id(live.iterator)] = live.count
        return self.node(live, None, capture, live.site, live.count, live.steps)

    def fits(self, live: Live, node: Node) -> bool:
        return bool(live.site == node.meta[1])

    def match(self, live: Live, node: Node, restore: Restore) -> None:
        # The iterators of a `zip` draw their seeds in turns, so one alone cannot be replayed.
        if restore.aim is not Aim.OBJECTS and _wraps_replayed(node.fields.get("iterator"), restore):
            live.count += sum(
                1 for _ in itertools.islice(live.iterator, max(node.meta[2] - live.count, 0))
            )
        restore.taken[id(live.iterator)] = live.count
        super().match(live, node, restore)

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        if restore.aim is Aim.OBJECTS:
            return
        if node.fields and (iterator := restore.value(node.fields["iterator"])) is not ABSENT:
            live.iterator = iterator
        live.count, live.steps = node.meta[2:]


class Builtin(Kind):
    """This is for an iterator that says how to make another like it, in `__reduce__()`."""

    name = "iterator"

    def _parts(self, live: Live) -> tuple[Live, ...]:
        parts: tuple[Live, ...] = (*live.__reduce__(), None)[:3]
        return parts

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        factory, arguments, state = self._parts(live)
        if id(live) in capture.taken or loops.pulled(live):
            count = capture.taken.get(id(live), 0) + loops.pulled(live)
            capture.taken.update(
                dict.fromkeys(map(id, arguments), count) if factory is not filter else ()
            )
        node = self.bare_node(live, None, factory.__name__, state, loops.pulled(live))
        node.items.extend(map(capture.encode, arguments))
        return node

    def fits(self, live: Live, node: Node) -> bool:
        return False

    def offer(self, live: Live, node: Node, restore: Restore) -> None:
        """The iterator is made anew, but what it draws from may have to stay."""
        if name_of(type(live)) != node.meta[0]:
            return
        arguments = self._parts(live)[1]
        if id(live) in restore.taken or loops.pulled(live):
            count = restore.taken.get(id(live), 0) + loops.pulled(live)
            restore.taken.update(dict.fromkeys(map(id, arguments), count))
        for value, argument in zip(node.items, arguments, strict=False):
            restore.match(value, argument)

    def make(self, node: Node, restore: Restore) -> Live:
        _, factory, state, pulls = node.meta
        arguments = [restore.value(item) for item in node.items]
        if factory not in _FACTORIES or any(argument is ABSENT for argument in arguments):
            return super().make(node, restore)
        iterator = _FACTORIES[factory](*arguments)
        if state is not None:
            # A list may be filled only later, and the position would be clipped to its length.
            restore.finally_.append(lambda: iterator.__setstate__(state))
        if pulls:
            loops.set_pulls(iterator, pulls)
        return iterator


class Replayed(Kind):
    """This is for an iterator that cannot be looked into, whose items are drawn again.

    `meta` is the class, the number of items drawn, and how many of those no running loop drew.
    """

    name = "replayed"
    reuses_originals = True
    has_children = False

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        drawn: int | None = capture.taken.get(id(live), 0) + loops.pulled(live)
        if capture.depth == Depth.FULL and origin is not None and self._is_uncounted(live, capture):
            capture.unheld[number] = f"a {type(live).__name__} that is read in a roundabout way"
            drawn = None
        is_minor = bool(capture.context & LIBRARY)
        return Node(
            self.name, origin, [name_of(type(live)), drawn, loops.pulled(live), is_minor], {}, []
        )

    def _is_uncounted(self, live: Live, capture: Capture) -> bool:
        """Returns whether items are drawn through `__next__`, or an iterator such as islice."""
        if id(live) in capture.uncounted:
            return True
        wrappers = (other for other in capture.objects if id(other) in capture.taken)
        is_wrapped = (part is live for wrapper in wrappers for part in gc.get_referents(wrapper))
        return id(live) not in capture.taken and any(is_wrapped)

    def make(self, node: Node, restore: Restore) -> Live:
        return ABSENT if node.meta[3] and not node.meta[1] else super().make(node, restore)

    def match(self, live: Live, node: Node, restore: Restore) -> None:
        if not _is_wanted(live, restore):
            return
        drawn, pulls = node.meta[1:3]
        missing = (drawn or 0) - restore.taken.get(id(live), 0) - loops.pulled(live)
        if drawn is None or missing < 0:
            raise Lost(f"a {type(live).__name__} whose position is not known")
        # The script's last pull may have found the iterator at its end.
        if sum(1 for _ in itertools.islice(live, missing)) < missing - bool(pulls):
            raise Lost(f"a {type(live).__name__} that now ends sooner")
        if pulls:
            loops.set_pulls(live, pulls)

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        pass


class Generator(Replayed):
    """A followed generator is run up to the same `yield`, and then given its variables.

    Its `meta` is the class, its function's name, its state and the offset of that `yield`.
    """

    name = "generator"
    has_children = True

    def is_late(self, live: Live) -> bool:
        return not followed.is_generator(live)

    def fields(self, live: Live) -> dict[str, Live]:
        if not followed.is_generator(live) or live.gi_frame is None or live.gi_running:
            return {}
        running = loops.in_generators.get(id(live.gi_frame), ())
        inner = None if loops.is_delegation(live.gi_yieldfrom) else live.gi_yieldfrom
        fields = {"variables": FrameScope(live.gi_frame), "yield from": inner}
        return fields | {f"loop {depth}": loop for depth, loop in enumerate(running)}

    def _place(self, live: Live) -> Value:
        state = inspect.getgeneratorstate(live)
        return [state, live.gi_frame.f_lasti if state == inspect.GEN_SUSPENDED else None]

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        if not followed.is_generator(live):
            node = super().capture(live, number, origin, capture)
            return node._replace(meta=[*node.meta, live.__qualname__])
        if capture.depth in (Depth.BASELINE, Depth.SHALLOW):
            return self.bare_node(live, origin, None, live.__qualname__)
        capture.context &= ~LIBRARY if followed.is_own(live.gi_code) else ~0
        return self.node(live, origin, capture, self._place(live), live.__qualname__)

    def fits(self, live: Live, node: Node) -> bool:
        return bool(live.__qualname__ == node.meta[-1])

    def make(self, node: Node, restore: Restore) -> Live:
        if len(node.meta) > 3:
            return super().make(node, restore)
        if node.meta[1] and node.meta[1][0] == inspect.GEN_CLOSED:
            return iter(())
        return Kind.make(self, node, restore)

    def match(self, live: Live, node: Node, restore: Restore) -> None:
        if not followed.is_generator(live):
            super().match(live, node, restore)
        elif node.meta[1] and _is_wanted(live, restore) and not live.gi_running:
            self._drive(live, node.meta[1])
            if live.gi_yieldfrom is not None:
                restore.taken.setdefault(id(live.gi_yieldfrom), 0)
            Kind.match(self, live, node, restore)

    def _drive(self, live: Live, place: Value) -> None:
        if place[0] == inspect.GEN_CLOSED:
            live.close()
        deadline = time.monotonic() + _TIME_TO_DRIVE
        while self._place(live) != place:
            is_hopeless = place[0] != inspect.GEN_SUSPENDED or time.monotonic() > deadline
            if is_hopeless or next(live, ABSENT) is ABSENT:
                raise Lost("a generator that does not come back to the `yield` at which it stood")

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        inner = node.fields.get("yield from")
        if inner is None or not _is_wanted(live, restore):
            return
        if restore.value(inner) is not live.gi_yieldfrom:
            raise Lost(f"a generator that yields from another {type(live.gi_yieldfrom).__name__}")


class LoaderIterator(Kind):
    """This is for a pass over a DataLoader. `loaders` explains it, and what `meta` holds."""

    name = "pass"
    reuses_originals = True

    def fields(self, live: Live) -> dict[str, Live]:
        return loaders.children_of(live)

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        if capture.depth in (Depth.BASELINE, Depth.SHALLOW):
            return self.bare_node(live, origin, None)
        if (progress := loaders.progress_of(live)) is None:
            capture.unheld[number] = (
                "a DataLoader's iterator that began too early, or is out of order"
            )
            return self.bare_node(live, origin, None)
        blobs = {name: capture.add_blob(record) for name, record in progress.records.items()}
        return self.node(
            live, origin, capture, [progress.count, progress.is_first, blobs, progress.epochs]
        )

    def make(self, node: Node, restore: Restore) -> Live:
        if node.meta[1] is None or restore.aim is not Aim.EXACT:
            return super().make(node, restore)
        return object.__new__(find_class(node.meta[0], loaders.BaseIterator))

    def match(self, live: Live, node: Node, restore: Restore) -> None:
        if _is_wanted(live, restore):
            super().match(live, node, restore)

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        if not _is_wanted(live, restore):
            return
        if node.meta[1] is None:
            raise Lost("a DataLoader's iterator whose position is not known")
        count, is_first, blobs, epochs = node.meta[1]
        records = {name: bytes(restore.record.blobs[blob]) for name, blob in blobs.items()}
        loader = restore.value(node.fields["loader"])
        stream = restore.value(node.fields["stream"]) if "stream" in node.fields else None
        progress = loaders.Progress(count, is_first, records, epochs)
        rebuild = torch.enable_grad()(loaders.rebuild)
        restore.finally_.append(lambda: rebuild(live, loader, progress, stream))
