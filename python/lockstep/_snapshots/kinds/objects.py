"""The kinds for instances of classes that are written in Python, for containers and for scopes."""

from __future__ import annotations

import collections
import contextlib
import copyreg
import functools
import itertools
import operator
import zlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from torch.utils.data import Dataset

from .. import followed, loops, values
from ..record import Live, Node, Value
from ..values import Lost, find_class
from .base import ABSENT, DATASET, LIBRARY, OPTIMIZER, Aim, Depth, Kind, builtin_base, item_key

if TYPE_CHECKING:
    from ..capture import Capture
    from ..restore import Restore

# A longer container is left out while it has the very same items as in the baseline, provided that
# those cannot change, or are a dataset's, or are more than the second number.
_LONG, _HUGE = 1000, 100_000
_LONG_IF_SHALLOW = 64
# These say in a node's `meta` that its children are left out, and why.
SKIPPED, UNCHANGED = "skipped", "unchanged"
# This is `type`, for the caches below.
_class_of: Callable[[Live], Live] = type


@functools.cache
def _slots(cls: Live) -> list[str]:
    return list(copyreg._slotnames(cls))  # type: ignore[attr-defined]


@functools.cache
def _context(cls: Live) -> tuple[int, int]:
    """Returns the flags that a class's instances clear for their children, and those they set."""
    is_own = cls.__module__ in followed.own_modules() or cls.__module__ == "__main__"
    is_neutral = cls.__module__ in (
        "builtins",
        "collections",
        "types",
        "argparse",
        "_thread",
        loops.__name__,
    )
    flags = DATASET * (Dataset in cls.__mro__) | LIBRARY * (not is_own and not is_neutral)
    return LIBRARY * is_own, flags


def _attributes(live: Live) -> dict[str, Live]:
    """Returns the object's own `__dict__`, without running any code of its class."""
    try:
        found: dict[str, Live] = object.__getattribute__(live, "__dict__")
    except AttributeError:
        return getattr(live, "__dict__", {}) if type(live).__module__ == "_thread" else {}
    return found


def _are_plain(items: list[Live]) -> bool:
    """Returns whether the items are numbers, strings and flat tuples of those."""
    plain = values.PLAIN | {bytes}
    if set(map(type, items)) <= plain:
        return True
    return all(
        plain.issuperset(map(type, item if type(item) is tuple else (item,))) for item in items
    )


class Variables(Kind):
    name = "scope"
    reuses_originals = True

    def fields(self, live: Live) -> dict[str, Live]:
        return dict(live.read())

    def fits(self, live: Live, node: Node) -> bool:
        return True

    def make(self, node: Node, restore: Restore) -> Live:
        raise Lost("in a function or a module that the restarted script has not come to")

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        live.write(self.restored_fields(live, node, restore))


class Instance(Kind):
    """`meta` is the class, and then SKIPPED, UNCHANGED or null."""

    name = "instance"

    def fields(self, live: Live) -> dict[str, Live]:
        fields = _attributes(live)
        if slots := _slots(_class_of(live)):
            fields = dict(fields)
            for slot in slots:
                with contextlib.suppress(AttributeError):
                    fields[slot] = object.__getattribute__(live, slot)
        return fields

    def enter(self, live: Live, capture: Capture) -> None:
        cleared, added = _context(_class_of(live))
        capture.context = capture.context & ~cleared | added

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        self.enter(live, capture)
        return self.node(live, origin, capture, None)

    def make(self, node: Node, restore: Restore) -> Live:
        cls = find_class(node.meta[0])
        if node.meta[1] or restore.kind_of(cls) is not self:
            return super().make(node, restore)
        return builtin_base(cls).__new__(cls)

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        if node.meta[1]:
            return
        attributes = _attributes(live)
        for name, value in self.restored_fields(live, node, restore).items():
            if name in _slots(_class_of(live)):
                object.__setattr__(live, name, value)
            else:
                attributes[name] = value
        for name in self.fields(live).keys() - node.fields.keys():
            if not restore.is_own_addition(node, name) and not self.is_left_out(name, node):
                attributes.pop(name, None)

    def is_left_out(self, name: str, node: Node) -> bool:
        """Returns whether the node says nothing about a field that it lacks."""
        return False


class Optimizer(Instance):
    name = "optimizer"

    def fields(self, live: Live) -> dict[str, Live]:
        # A scheduler wraps `step` only to warn about the order of the calls.
        return {name: value for name, value in super().fields(live).items() if name != "step"}

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        self.enter(live, capture)
        fields = {}
        for name, value in self.fields(live).items():
            if name != "state":
                fields[name] = capture.encode(value)
        if "state" in vars(live) and capture.depth >= Depth.BASELINE:
            capture.context |= OPTIMIZER
            fields["state"] = capture.encode(live.state)
        meta = [values.name_of(type(live)), None, capture.depth >= Depth.BASELINE]
        return Node(self.name, origin, meta, fields, [])

    def make(self, node: Node, restore: Restore) -> Live:
        optimizer = super().make(node, restore) if node.meta[2] else Kind.make(self, node, restore)
        # The constructor would do this, which makes the class's `step` call the global hooks.
        optimizer._patch_step_function()
        return optimizer

    def is_left_out(self, name: str, node: Node) -> bool:
        return name == "state"


class _Container(Instance):
    """The items are handled through the built-in base, whatever a subclass overrides."""

    def items(self, live: Live) -> Iterable[Live]:
        raise NotImplementedError

    def length(self, live: Live) -> int:
        return int(_base(live).__len__(live))

    def encode_items(self, live: Live, capture: Capture) -> list[Value]:
        return list(map(capture.encode, self.items(live)))

    def extra(self, live: Live, capture: Capture) -> Value:
        return None

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        length = self.length(live)
        if capture.depth == Depth.SHALLOW and length > _LONG_IF_SHALLOW:
            return self.bare_node(live, origin, SKIPPED)
        if length > _LONG and capture.depth == Depth.BASELINE:
            items = list(self.items(live))
            is_plain = _are_plain(items)
            if is_plain or capture.context & DATASET or length > _HUGE:
                digest = self._digest(live) if is_plain else None
                capture.marks[number] = items, digest
                return self.bare_node(live, origin, UNCHANGED, length, digest)
        elif (
            length > _LONG
            and (mark := capture.mark_of(origin))
            and self._is_as_marked(live, mark[0], capture)
        ):
            return self.bare_node(live, origin, UNCHANGED, length, mark[1])
        self.enter(live, capture)
        node = self.node(live, origin, capture, None, self.extra(live, capture))
        if length:
            node.items.extend(self.encode_items(live, capture))
        return node

    def is_late(self, live: Live) -> bool:
        return self.length(live) > _LONG

    def _digest(self, live: Live) -> int:
        items = list(self.items(live))
        # The order of a set of strings differs between processes.
        text = repr(sorted(map(repr, items)) if self.name == "set" else items)
        return zlib.crc32(text.encode(errors="replace"))

    def _is_as_marked(self, live: Live, mark: list[Live], capture: Capture) -> bool:
        # A dataset's samples may be millions, so a light capture looks at the first few only.
        items = self.items(live)
        if capture.depth == Depth.LIGHT and capture.context & DATASET:
            items = itertools.islice(items, _LONG)
        per_item = 2 if self.name == "mapping" else 1
        return len(mark) == per_item * self.length(live) and all(map(operator.is_, items, mark))

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        if node.meta[1] == UNCHANGED and node.meta[2] != self.length(live):
            raise Lost(f"of length {self.length(live)}, but was of length {node.meta[2]}")
        if (
            node.meta[1] == UNCHANGED
            and restore.aim is Aim.EXACT
            and node.meta[3]
            and node.meta[3] != self._digest(live)
        ):
            raise Lost("data that the restarted script has made with other values")
        if not node.meta[1]:
            super().write(live, node, restore)
            self.write_items(live, node, restore)

    def write_items(self, live: Live, node: Node, restore: Restore) -> None:
        raise NotImplementedError


def _base(container: Live) -> Live:
    return _base_of_class(_class_of(container))


@functools.cache
def _base_of_class(cls: Live) -> Live:
    bases = (collections.OrderedDict, dict, list, collections.deque, tuple, set, frozenset)
    return next(base for base in bases if issubclass(cls, base))


class Mapping(_Container):
    """The items are keys and values in turns."""

    name = "mapping"

    def items(self, live: Live) -> Iterable[Live]:
        return itertools.chain.from_iterable(_base(live).items(live))

    def encode_items(self, live: Live, capture: Capture) -> list[Value]:
        items: list[Value] = []
        for key, value in list(_base(live).items(live)):
            items += (capture.encode_key(key), capture.encode(value))
        return items

    def extra(self, live: Live, capture: Capture) -> Value:
        is_default = issubclass(type(live), collections.defaultdict)
        return capture.encode(live.default_factory) if is_default else None

    def match(self, live: Live, node: Node, restore: Restore) -> None:
        super().match(live, node, restore)
        for key, value in zip(node.items[::2], node.items[1::2], strict=True):
            restore.match(value, dict.get(live, restore.key(key), ABSENT))

    def make(self, node: Node, restore: Restore) -> Live:
        mapping = super().make(node, restore)
        if issubclass(type(mapping), collections.defaultdict):
            mapping.default_factory = restore.value(node.meta[2])
        return mapping

    def write_items(self, live: Live, node: Node, restore: Restore) -> None:
        base, pairs = _base(live), {}
        for index, (key, value) in enumerate(zip(node.items[::2], node.items[1::2], strict=True)):
            if (live_key := restore.value(key)) is not ABSENT:
                current = dict.get(live, live_key, ABSENT)
                pairs[live_key] = restore.child(node, item_key(key, index), value, current)
        for key, value in base.items(live):
            if (
                type(key) is str
                and key not in pairs
                and restore.is_own_addition(node, item_key(key, 0))
            ):
                pairs[key] = value
        base.clear(live)
        for key, value in pairs.items():
            if value is not ABSENT:
                base.__setitem__(live, key, value)


class Sequence(_Container):
    name = "sequence"

    def items(self, live: Live) -> Iterable[Live]:
        items: Iterable[Live] = _base(live).__iter__(live)
        return items

    def extra(self, live: Live, capture: Capture) -> Value:
        return getattr(live, "maxlen", None) if _base(live) is collections.deque else None

    def _current(self, live: Live) -> Iterable[Live]:
        return itertools.chain(list(self.items(live)), itertools.repeat(ABSENT))

    def fits(self, live: Live, node: Node) -> bool:
        is_deque = _base(live) is collections.deque and not node.meta[1]
        return super().fits(live, node) and (not is_deque or live.maxlen == node.meta[2])

    def match(self, live: Live, node: Node, restore: Restore) -> None:
        super().match(live, node, restore)
        for value, current in zip(node.items, self._current(live), strict=False):
            restore.match(value, current)

    def make(self, node: Node, restore: Restore) -> Live:
        sequence = super().make(node, restore)
        if _base(sequence) is collections.deque:
            collections.deque.__init__(sequence, (), node.meta[2])
        return sequence

    def write_items(self, live: Live, node: Node, restore: Restore) -> None:
        pairs = enumerate(zip(node.items, self._current(live), strict=False))
        items = [restore.child(node, f"#{index}", *pair) for index, pair in pairs]
        _base(live).clear(live)
        _base(live).extend(live, [None if item is ABSENT else item for item in items])


class Tuple(Sequence):
    """This is for a named tuple, and for a long one. Any other is a plain value."""

    name = "tuple"

    def fits(self, live: Live, node: Node) -> bool:
        return bool(node.meta[1]) and super().fits(live, node)

    def make(self, node: Node, restore: Restore) -> Live:
        if node.meta[1]:
            return Kind.make(self, node, restore)
        cls, items = find_class(node.meta[0], tuple), restore.value(["tuple", *node.items])
        # The results of torch.max() and the like are tuples that are written in C.
        return cls(items) if hasattr(cls, "n_fields") else tuple.__new__(cls, items)

    def write_items(self, live: Live, node: Node, restore: Restore) -> None:
        pass


class Set(_Container):
    name = "set"

    def items(self, live: Live) -> Iterable[Live]:
        items: Iterable[Live] = _base(live).__iter__(live)
        return items

    def encode_items(self, live: Live, capture: Capture) -> list[Value]:
        return list(map(capture.encode_key, self.items(live)))

    def extra(self, live: Live, capture: Capture) -> Value:
        """Returns whether the set is the script's own."""
        return not capture.context & LIBRARY

    def fits(self, live: Live, node: Node) -> bool:
        is_fixed = _base(live) is frozenset and node.origin is None
        return not is_fixed and super().fits(live, node)

    def make(self, node: Node, restore: Restore) -> Live:
        if node.meta[0] == ["builtins", "frozenset"] and not node.meta[1]:
            return frozenset(map(restore.value, node.items))
        return super().make(node, restore)

    def write_items(self, live: Live, node: Node, restore: Restore) -> None:
        members = list(map(restore.value, node.items))
        if _base(live) is not set or any(member is ABSENT for member in members):
            return
        # A set that is refilled may come out in another order, so an equal one is left alone.
        if set(members) != live:
            set.clear(live)
            set.update(live, members)
        if node.meta[2] and _are_plain(members) and members != list(live):
            # Nothing can give a set a chosen order, and most are only ever asked for a member.
            if (
                restore.aim is Aim.EXACT
                and restore.name(node).rpartition(".")[2] in followed.iterated_names
            ):
                raise Lost("a set that has come back in another order; use sorted() on it")
            doubt = "is a set that has come back in another order; sort it wherever that matters"
            restore.doubts.append((node, doubt))
