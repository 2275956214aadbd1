"""Relates the baseline of a snapshot's process to that of the restarted one.

Where the two differ, the snapshot's value is right as a rule: the difference may come from the
clock, or from a checkpoint that the script has loaded by itself. But a value that says where the
process runs has to be the new one.
"""

import collections
import os
import re
from pathlib import Path

from .capture import Baseline
from .kinds.base import ABSENT, item_key
from .record import Live, Node, Record, Value, references

# A name with one of these words holds something about the process's place.
_ABOUT_THE_PLACE = re.compile(
    r"(\b|_)(rank|devices?|gpus?|nodes?|local|process(es)?|pid|port|addr(ess)?|host(name)?|main"
    r"|master)(\b|_)",
    re.IGNORECASE,
)
# A greater number may be a reading of a clock.
_LARGEST_SETTING = 1000


def _keyed(node: Node) -> dict[str, Value]:
    """Returns a node's children by keys that mean the same in two processes."""
    if node.kind == "mapping":
        pairs = zip(node.items[::2], node.items[1::2], strict=True)
        items = {item_key(key, index): value for index, (key, value) in enumerate(pairs)}
    else:
        ordered = () if node.kind == "set" else node.items
        items = {f"#{index}": value for index, value in enumerate(ordered)}
    return node.fields | items


def _has_moved(old: str, new: str) -> bool:
    """Returns whether two paths part at a file or folder of which only the new one is here."""
    for index, (theirs, ours) in enumerate(zip(Path(old).parts, Path(new).parts, strict=False)):
        if theirs != ours:
            common = Path(*Path(old).parts[:index])
            return os.path.exists(common / ours) and not os.path.exists(common / theirs)  # noqa: PTH110
    return False


class Origins:
    def __init__(self, theirs: Record, ours: Baseline) -> None:
        self.baseline = ours
        # These are the values that depend on the place, by their node's origin and their key, as
        # (theirs, ours). Either may be ABSENT.
        self.of_the_place: dict[int, dict[str, tuple[Value, Value]]] = collections.defaultdict(dict)
        # These are the origins of the lists that depend on the place, such as one of devices.
        self.left_alone: set[int] = set()
        # These are the paths that do. The script may have passed them on to other variables.
        self.moved_paths: dict[str, str] = {}
        # These look like settings that the user has changed, as (origin, key, theirs, ours).
        self._changed: list[tuple[int, str, Value, Value]] = []
        self._theirs = theirs
        self._numbers, self._taken = {0: 0}, {0}
        self._waiting = collections.deque([0])
        while self._waiting:
            number = self._waiting.popleft()
            old, new = (
                _keyed(theirs.nodes[number]),
                _keyed(ours.record.nodes[self._numbers[number]]),
            )
            for key in old | new:
                self._relate(number, key, old.get(key, ABSENT), new.get(key, ABSENT))

    def _relate(self, number: int, key: str, old: Value, new: Value) -> None:
        old_nodes, new_nodes = list(references(old)), list(references(new))
        if old_nodes or new_nodes:
            for pair in zip(old_nodes, new_nodes, strict=False):
                self._pair(*pair)
            if _ABOUT_THE_PLACE.search(key) and old_nodes and new_nodes:
                theirs, ours = (
                    self._theirs.nodes[old_nodes[0]],
                    self.baseline.record.nodes[new_nodes[0]],
                )
                if theirs.kind == "sequence" and len(theirs.items) != len(ours.items):
                    self.left_alone.add(old_nodes[0])
            return
        if old == new:
            return
        match old, new:
            case [str(a), str(b)] | [["path", a], ["path", b]] if _has_moved(a, b):
                self.moved_paths[a] = b
            case [str(a), str(b)] if a.startswith("cuda:") and b.startswith("cuda:"):
                self.of_the_place[number][key] = old, new
            case _ if _ABOUT_THE_PLACE.search(key):
                self.of_the_place[number][key] = old, new
            case [int(), int()] | [float(), float()] if (
                abs(old) < _LARGEST_SETTING or type(old) is int
            ):
                self._changed.append((number, key, old, new))

    def _pair(self, old: int, new: int) -> None:
        theirs, ours = self._theirs.nodes[old], self.baseline.record.nodes[new]
        is_alike = theirs.kind == ours.kind and theirs.meta[0] == ours.meta[0]
        if is_alike and old not in self._numbers and new not in self._taken:
            self._numbers[old] = new
            self._taken.add(new)
            self._waiting.append(old)

    def object(self, origin: int | None) -> Live:
        """Returns this process's counterpart of an object in the other's baseline, or None."""
        return self.baseline.object(self._numbers[origin]) if origin in self._numbers else None

    def changed_settings(self, most: int) -> list[str]:
        """Describes numbers that the restarted script has set otherwise before its loop."""
        descriptions = []
        for number, key, old, new in self._changed[:most]:
            owner = "" if self._theirs.nodes[number].kind == "scope" else self._theirs.name(number)
            name = f"{owner}.{key.strip('[]')}".lstrip(".")
            descriptions.append(f"`{name}` was {old!r} and is now {new!r}")
        return descriptions
