"""Turns the objects that a script can reach into a record.

The *baseline* is a capture from just before the training loop. A restarted script makes the same
objects again by itself, and takes a baseline of its own. So a record names such an object by its
number in the baseline, its *origin*, and leaves out large data that has not changed since.
"""

import collections
import contextlib
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from . import kinds, randomness, values
from .kinds.base import DATASET, Depth
from .packing import Blob
from .record import Live, Node, Record, Value
from .scopes import Root, Scope

_LONGEST_TUPLE = 1000
# An integer key that is greater than this may be an object's id().
_LOWEST_ADDRESS = 1 << 32


class Capture:
    """One walk from some scopes. The record's blobs are views, and not copies."""

    def __init__(
        self, scopes: Mapping[str, Scope], depth: Depth, baseline: "Baseline | None" = None
    ) -> None:
        self.depth = depth
        self.baseline = baseline
        self.record = Record()
        # These are the objects and their contexts, by their nodes' numbers.
        self.objects: list[Live] = []
        self.contexts: list[int] = []
        # A kind may note here what a later capture needs in order to tell that nothing changed.
        self.marks: dict[int, Any] = {}
        # These are the nodes that a restart cannot get back, with what they are.
        self.unheld: dict[int, str] = {}
        # These are the nodes of which nobody can tell whether they hold state.
        self.unseen: dict[int, str] = {}
        # A kind notes here, by id, how many items a running loop has taken from an iterator.
        self.taken: dict[int, int] = {}
        # These are the blobs that other ranks are likely to have too, by the name of their group.
        self.shared: dict[str, dict[int, str]] = collections.defaultdict(dict)
        # These are the ids of the iterators whose pulls nobody counts.
        self.uncounted: set[int] = set()
        # These are the arrays that own their memory.
        self.arrays: list[Live] = []
        # These are the roles of tensors' storages, by id.
        self.roles: dict[int, str] = {}
        self.context = 0
        self._numbers: dict[int, int] = {}
        self._walk(Root(scopes))
        if depth != Depth.BASELINE:
            self.record.generators = randomness.global_states()

    def _walk(self, root: Root) -> None:
        # A scope is made anew for each capture, so its origin goes by its name.
        earlier = self.baseline.record.nodes[0].fields if self.baseline else {}
        scopes = {
            id(scope): earlier[name][0] for name, scope in root.read().items() if name in earlier
        }
        nodes: dict[int, Node] = {}
        late: collections.deque[int] = collections.deque()
        self.encode(root)
        # The walk is breadth first, since the list of objects grows on the way.
        reached = 0
        while reached < len(self.objects) or late:
            is_due = reached == len(self.objects)
            number = late.popleft() if is_due else reached
            reached += not is_due
            live = self.objects[number]
            kind = kinds.of(type(live))
            if not is_due and kind.is_late(live):
                # Whatever has children goes before what has none.
                (late.appendleft if kind.has_children else late.append)(number)
                continue
            origin = scopes.get(id(live), self.baseline.origin_of(live)) if self.baseline else None
            self.context = self.contexts[number]
            nodes[number] = kind.capture(live, number, origin, self)
        self.record.nodes = [nodes[number] for number in range(len(nodes))]

    def encode(self, live: Live) -> Value:
        cls = type(live)
        if cls in values.PLAIN:
            return live
        number = self._numbers.get(id(live))
        if number is not None:
            self.contexts[number] |= self.context & DATASET
            return [number]
        if cls is tuple and len(live) <= _LONGEST_TUPLE:
            return ["tuple", *map(self.encode, live)]
        if cls is types.MethodType:
            return ["method", self.encode(live.__self__), self.encode(live.__func__)]
        if encoder := _encoder_for(cls):
            return encoder(live)
        self._numbers[id(live)] = number = len(self.objects)
        self.objects.append(live)
        self.contexts.append(self.context)
        return [number]

    def encode_key(self, key: Live) -> Value:
        if type(key) is int and key > _LOWEST_ADDRESS and self.baseline:
            origin = self.baseline.numbers.get(key)
            return key if origin is None else ["id", origin]
        return self.encode(key)

    def add_blob(self, blob: Blob) -> int:
        self.record.blobs.append(blob)
        return len(self.record.blobs) - 1

    def mark_of(self, origin: int | None) -> Any:  # noqa: ANN401
        return None if self.baseline is None or origin is None else self.baseline.marks.get(origin)


_encoders: dict[type[Any], Callable[[Live], Value] | None] = {}


def _encoder_for(cls: type[Any]) -> Callable[[Live], Value] | None:
    if cls not in _encoders:
        _encoders[cls] = values.encoder_for(cls)
    return _encoders[cls]


class Baseline:
    """Remembers a capture's objects, as far as possible without keeping them alive."""

    def __init__(self, scopes: Mapping[str, Scope], has_trained: bool) -> None:
        # Weights that have been trained may come out otherwise in another process.
        self.has_trained = has_trained
        capture = Capture(scopes, Depth.BASELINE)
        self.record = capture.record
        self.tree = capture.record.tree()
        self.marks = capture.marks
        self.numbers = {id(live): number for number, live in enumerate(capture.objects)}
        self._references = [_reference(live) for live in capture.objects]

    def object(self, number: int) -> Live:
        """Returns None if the object is gone."""
        return self._references[number]()

    def origin_of(self, live: Live) -> int | None:
        number = self.numbers.get(id(live))
        return number if number is not None and self._references[number]() is live else None


def _reference(live: Live) -> Callable[[], Live]:
    with contextlib.suppress(TypeError):
        return weakref.ref(live)
    return lambda: live
