"""Makes a script's live objects equal to a record.

Each node is first *matched* with a live object: with its origin's counterpart in this process's
baseline, or else with what stands in the same place. A matched object is changed in place, so that
whatever the record does not know of still refers to the right one. Other nodes become new objects.
Restoring calls no constructor and imports no module.
"""

import collections
import contextlib
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from . import kinds, randomness, values
from .kinds.base import ABSENT, Aim, Kind
from .origins import Origins
from .record import Live, Node, Record, Value
from .scopes import Root, Scope
from .values import Lost


class CannotRestore(Exception):
    """The message names a variable, and says why."""


class Tripwire:
    """Is set off if the script makes use of something that has not come back."""

    def __init__(self) -> None:
        self.refuse: Callable[[str], None] = sys.exit

    def trip(self, reason: str) -> None:
        self.refuse(reason)


class Restore:
    """One restore. `objects` then has the live objects, by their nodes' numbers."""

    def __init__(
        self, record: Record, scopes: Mapping[str, Scope], aim: Aim, origins: Origins | None = None
    ) -> None:
        self.record = record
        self.aim = aim
        self.origins = origins
        self.objects: dict[int, Live] = {}
        # A kind notes here, by id, how many items a running loop has taken from an iterator.
        self.taken: dict[int, int] = {}
        # These run once all objects are in place.
        self.finally_: list[Callable[[], None]] = []
        # These are the nodes that have come back, but not in every respect, with what differs.
        self.doubts: list[tuple[Node, str]] = []
        self.tripwire = Tripwire()
        self._collectives: list[tuple[list[int], int, Callable[[Live, Node, Restore], None]]] = []
        self._lost: dict[int, Lost] = {}
        self._claimed: set[int] = set()
        # This many new objects are being filled.
        self._making = 0
        self._unvisited: dict[int, Live] = {}
        self._waiting: collections.deque[int] = collections.deque()

        # Matching runs the script's own generators, which may train.
        with torch.enable_grad():
            self._match_all(Root(scopes))
        # All ranks must make these calls in one order, though they may meet the objects in others.
        for _, number, call in sorted(self._collectives, key=lambda entry: entry[0]):
            self._blame(number, call, self.objects[number])
        for number, live in list(self.objects.items()):
            if not (origins and record.nodes[number].origin in origins.left_alone):
                self._blame(number, kinds.named(record.nodes[number].kind).write, live)
        for finish in self.finally_:
            finish()
        randomness.set_global_states(record.generators)

    def _blame(
        self, number: int, action: Callable[[Live, Node, "Restore"], None], live: Live
    ) -> None:
        try:
            action(live, self.record.nodes[number], self)
        except Lost as lost:
            if self.aim is Aim.EXACT:
                name = self.record.name(getattr(lost, "number", number))
                raise CannotRestore(f"`{name}` is {lost}") from None

    def _match_all(self, root: Scope) -> None:
        self._pair(0, root)
        originals = {}
        for number, node in enumerate(self.record.nodes if self.origins else ()):
            live = self.origins and self.origins.object(node.origin)
            if node.kind != "scope" and live is not None and self._fits(node, live):
                originals[number] = live
        self.objects |= originals
        self._claimed |= set(map(id, originals.values()))
        # The loops come first, so the originals wait until the walk reaches them or ends.
        self._unvisited = originals
        while self._waiting or self._unvisited:
            if not self._waiting:
                self._waiting.extend(self._unvisited)
                self._unvisited.clear()
            number = self._waiting.popleft()
            self._blame(
                number, kinds.named(self.record.nodes[number].kind).match, self.objects[number]
            )

    def add_collective(
        self, order: list[int], live: Live, call: Callable[[Live, Node, "Restore"], None]
    ) -> None:
        """Has `call` made for a matched object, before any object is written to."""
        self._collectives.append((order, self.numbers()[id(live)], call))

    def numbers(self) -> dict[int, int]:
        """Returns the nodes' numbers by the ids of their objects."""
        return {id(live): number for number, live in self.objects.items()}

    def name(self, node: Node) -> str:
        return self.record.name(
            next(n for n, other in enumerate(self.record.nodes) if other is node)
        )

    @property
    def is_making(self) -> bool:
        return self._making > 0

    def kind_of(self, cls: type[Any]) -> Kind:
        return kinds.of(cls)

    def _fits(self, node: Node, live: Live) -> bool:
        kind = kinds.of(type(live))
        return kind.name == node.kind and kind.fits(live, node)

    def _pair(self, number: int, live: Live) -> None:
        self.objects[number] = live
        self._claimed.add(id(live))
        self._waiting.append(number)

    def match(self, value: Value, live: Live) -> None:
        """Offers `live` as the object for `value`, since it stands in the same place."""
        if type(value) is not list:
            return
        if type(number := value[0]) is int:
            node = self.record.nodes[number]
            if number in self._unvisited:
                del self._unvisited[number]
                self._waiting.append(number)
            elif number in self.objects or live is ABSENT or id(live) in self._claimed:
                return
            elif node.kind == "iterator":
                kinds.named(node.kind).offer(live, node, self)
            elif type(live) not in values.PLAIN and self._fits(node, live):
                # An original that the script had let go of may still be in use out of sight.
                is_original = self.origins and self.origins.baseline.origin_of(live) is not None
                if not is_original or kinds.named(node.kind).reuses_originals:
                    self._pair(number, live)
        elif number == "tuple":
            for index, item in enumerate(value[1:]):
                self.match(
                    item, live[index] if type(live) is tuple and index < len(live) else ABSENT
                )
        elif number == "method" and type(live) is types.MethodType:
            self.match(value[1], live.__self__)
            self.match(value[2], live.__func__)

    def object(self, number: int) -> Live:
        """Returns a node's object, or ABSENT for one that does not matter. Raises Lost."""
        if number in self._lost:
            raise self._lost[number]
        if number not in self.objects:
            node = self.record.nodes[number]
            kind = kinds.named(node.kind)
            try:
                live = self.objects[number] = kind.make(node, self)
                if live is not ABSENT:
                    self._making += 1
                    try:
                        kind.write(live, node, self)
                    finally:
                        self._making -= 1
            except Lost as lost:
                vars(lost).setdefault("number", number)
                self.objects.pop(number, None)
                self._lost[number] = lost
                raise
        return self.objects[number]

    def value(self, value: Value) -> Live:
        if type(value) is str and self.origins:
            return self.origins.moved_paths.get(value, value)
        if type(value) is not list:
            return value
        match value:
            case [int(number)]:
                return self.object(number)
            case ["tuple", *items]:
                return tuple(None if item is ABSENT else item for item in map(self.value, items))
            case ["method", owner, function]:
                parts = self.value(function), self.value(owner)
                return ABSENT if any(part is ABSENT for part in parts) else types.MethodType(*parts)
            case ["id", origin]:
                return id(self.origins.object(origin)) if self.origins else ABSENT
            case ["path", text]:
                return values.decode(["path", self.value(text)])
        return values.decode(value)

    def key(self, value: Value) -> Live:
        """Returns a key of a mapping as far as it is known while matching, or else ABSENT."""
        if type(value) is list and type(value[0]) is int:
            return self.objects.get(value[0], ABSENT)
        if type(value) is list and any(type(item) is list for item in value[1:]):
            return ABSENT
        with contextlib.suppress(Lost):
            return self.value(value)
        return ABSENT

    def child(self, node: Node, key: str, value: Value, current: Live) -> Live:
        """Returns what is to stand under `key` in place of `current`. Either may be ABSENT."""
        theirs, ours = self._of_the_place(node).get(key, (ABSENT, ABSENT))
        if theirs == value:
            return current if ours is ABSENT else self.value(ours)
        try:
            restored = self.value(value)
        except Lost:
            # A new object must be whole. An unbound variable is an error as soon as it is used.
            is_harmless = (
                node.kind == "scope" and current is ABSENT and node is not self.record.nodes[0]
            )
            if self._making or (self.aim is Aim.EXACT and not is_harmless):
                raise
            return current
        return current if restored is ABSENT else restored

    def is_own_addition(self, node: Node, key: str) -> bool:
        """Returns whether only this process has a child under `key`, because of where it runs."""
        return self._of_the_place(node).get(key, (None, None))[0] is ABSENT

    def _of_the_place(self, node: Node) -> Mapping[str, tuple[Value, Value]]:
        known = self.origins.of_the_place if self.origins else {}
        return known[node.origin] if node.origin is not None and node.origin in known else {}
