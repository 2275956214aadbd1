"""Makes a script's live objects equal to a record.

Each node is first *matched* with a live object: with its origin's counterpart in this process's
baseline, or else with what stands in the same place. A matched object is changed in place, so that
whatever the record does not know of still refers to the right one. Other nodes become new objects.
Restoring calls no constructor and imports no module that a record names.
"""

import collections
import contextlib
import types
from collections.abc import Callable, Mapping
from typing import Any

from . import kinds, randomness, values
from .capture import Baseline
from .kinds.base import ABSENT, Aim, Kind, item_key
from .record import Live, Node, Record, Value, references
from .scopes import Root, Scope
from .values import Lost


class CannotRestore(Exception):
    """The message names a variable, and says why."""


class Origins:
    """Relates the baseline of a snapshot's process to this one's."""

    def __init__(self, theirs: Record, ours: Baseline) -> None:
        self.baseline = ours
        self.numbers = {0: 0}
        # These values differ because of where and when the process runs, or because the user has
        # changed a setting. They are by their node's origin and their key, as (theirs, ours).
        self.settings: dict[int, dict[str, tuple[Value, Value]]] = collections.defaultdict(dict)
        # These are the texts among them, such as a folder's name, which may have been passed on.
        self.texts: dict[str, str] = {}
        self._waiting = collections.deque([0])
        self._theirs, self._taken = theirs, {0}
        while self._waiting:
            number = self._waiting.popleft()
            mine = _keyed(ours.record.nodes[self.numbers[number]])
            its = _keyed(theirs.nodes[number])
            for key in its.keys() | mine.keys():
                pair = its.get(key, ABSENT), mine.get(key, ABSENT)
                if not self._relate(*pair):
                    self.settings[number][key] = pair

    def _relate(self, theirs: Value, ours: Value) -> bool:
        """Returns whether the two are alike."""
        match theirs, ours:
            case [[int(old)], [int(new)]]:
                nodes = self._theirs.nodes[old], self.baseline.record.nodes[new]
                if (
                    old not in self.numbers
                    and new not in self._taken
                    and nodes[0].kind == nodes[1].kind
                ):
                    self.numbers[old] = new
                    self._taken.add(new)
                    self._waiting.append(old)
                return True
            case [["tuple" | "method", *old], ["tuple" | "method", *new]] if len(old) == len(new):
                return all([self._relate(*pair) for pair in zip(old, new, strict=True)])  # noqa: C419
            case [str(old), str(new)] | [["path", old], ["path", new]] if old != new and "/" in old:
                self.texts[old] = new
        return bool(theirs == ours)

    def object(self, origin: int | None) -> Live:
        return self.baseline.object(self.numbers[origin]) if origin in self.numbers else None


def _keyed(node: Node) -> dict[str, Value]:
    """Returns a node's children by keys that mean the same in two processes."""
    if node.kind == "mapping":
        pairs = zip(node.items[::2], node.items[1::2], strict=True)
        items = {item_key(key, index): value for index, (key, value) in enumerate(pairs)}
    else:
        ordered = () if node.kind == "set" else node.items
        items = {f"#{index}": value for index, value in enumerate(ordered)}
    return node.fields | items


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
        self._collectives: list[tuple[list[int], int, Callable[[Live, Node, Restore], None]]] = []
        self._lost: dict[int, Lost] = {}
        self._claimed: set[int] = set()
        # This many new objects are being filled.
        self._making = 0
        self._unvisited: dict[int, Live] = {}
        self._waiting: collections.deque[int] = collections.deque()

        self._match_all(Root(scopes))
        # All ranks must make these calls in one order, though they may meet the objects in others.
        for _, number, call in sorted(self._collectives, key=lambda entry: entry[0]):
            self._blame(number, call, self.objects[number])
        for number, live in list(self.objects.items()):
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
        number = next(number for number, other in self.objects.items() if other is live)
        self._collectives.append((order, number, call))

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
            return self.origins.texts.get(value, value)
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
        if self.origins and node.origin in self.origins.settings:
            theirs, ours = self.origins.settings[node.origin].get(key, (None, None))
            if theirs is not ours and theirs == value and not _refers(value):
                return current if ours is ABSENT or _refers(ours) else self._setting(ours)
        try:
            restored = self.value(value)
        except Lost:
            # A new object must be whole. An unbound variable is an error as soon as it is used.
            is_harmless = node.kind == "scope" and current is ABSENT
            if self._making or (self.aim is Aim.EXACT and not is_harmless):
                raise
            return current
        return current if restored is ABSENT else restored

    def _setting(self, value: Value) -> Live:
        if type(value) is list and value[0] == "tuple":
            return tuple(map(self._setting, value[1:]))
        return values.decode(value) if type(value) is list else value

    def is_own_addition(self, node: Node, key: str) -> bool:
        """Returns whether only this process's baseline has a child under `key`."""
        settings: Mapping[str, Any] = (
            self.origins.settings.get(node.origin or -1, {}) if self.origins else {}
        )
        return key in settings and settings[key][0] is ABSENT


def _refers(value: Value) -> bool:
    return any(True for _ in references(value))
