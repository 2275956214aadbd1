"""Finds and inspects the objects that the user's variables lead to, without running their code."""

import collections
import contextlib
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import cast

from torch import Tensor

# These bound the time that a search takes.
_MAX_DEPTH = 3
_MAX_ITEMS_PER_CONTAINER = 64
_MAX_OBJECTS = 5000

_CODE_TYPES = (type, types.ModuleType, types.FunctionType, types.MethodType)
_PLAIN_TYPES = (int, float, str, bytes, type(None))
# A module's state_dict covers these attributes.
_MODULE_REGISTRIES = {"_modules", "_parameters", "_buffers"}


def reachable(roots: Iterable[tuple[str, object]]) -> Iterator[tuple[str, object]]:
    """Yields each object but Lockstep's own once, with the shortest expression that leads to it."""
    queue = collections.deque((name, root, 0) for name, root in roots)
    # The dict keeps the objects alive, so that no id is used twice.
    seen: dict[int, object] = {}
    while queue and len(seen) < _MAX_OBJECTS:
        name, found, depth = queue.popleft()
        kind = type(found)
        if id(found) in seen or issubclass(kind, _CODE_TYPES + _PLAIN_TYPES):
            continue
        seen[id(found)] = found
        if str(kind.__module__).partition(".")[0] == "lockstep":
            continue
        yield name, found
        if depth < _MAX_DEPTH:
            queue.extend((name + suffix, child, depth + 1) for suffix, child in _children(found))


def has_methods(candidate: object, *methods: str) -> bool:
    """Asks the object's class, so that no `__getattr__` or property of the object runs."""
    return all(callable(getattr(type(candidate), method, None)) for method in methods)


def tensor_version(tensor: Tensor) -> int:
    """Returns the count of in-place writes, or 0 for an inference tensor, which keeps none."""
    return 0 if tensor.is_inference() else tensor._version


def _children(parent: object) -> list[tuple[str, object]]:
    """Returns the items or attributes, each with what to append to the parent's expression."""
    # The object may have no __dict__, and another thread may change a container meanwhile.
    with contextlib.suppress(AttributeError, RuntimeError, TypeError):
        if issubclass(type(parent), dict):
            all_items = dict.items(cast("dict[object, object]", parent))
            items = itertools.islice(all_items, _MAX_ITEMS_PER_CONTAINER)
            return [(f"[{key!r}]", item) for key, item in items if type(key) in (str, int)]
        if type(parent) in (list, tuple):
            elements = cast("list[object]", parent)[:_MAX_ITEMS_PER_CONTAINER]
            return [(f"[{index}]", item) for index, item in enumerate(elements)]
        attributes = object.__getattribute__(parent, "__dict__")
        # A scheduler's state_dict leaves out the optimizer that it refers to.
        skipped = {"optimizer"} if "last_epoch" in attributes else _MODULE_REGISTRIES
        return [(f".{key}", item) for key, item in attributes.items() if key not in skipped]
    return []
