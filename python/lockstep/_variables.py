"""Finds the objects that the user's loop can reach, with the names that it has for them."""

import collections
import contextlib
import inspect
import itertools
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import cast

from ._leaving import user_frames

_DEPTH = 3
_ITEMS = 64
_MOST_OBJECTS = 5000
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)
_PLAIN = (int, float, str, bytes, type(None))
# A module's state_dict covers these.
_OF_MODULES = {"_modules", "_parameters", "_buffers"}


def of_loop() -> list[tuple[str, object]]:
    """Gives the variables of the frame that runs the loop, and of its callers outside libraries."""
    local: list[tuple[str, object]] = []
    shared: dict[int, dict[str, object]] = {}
    found_loop = False
    for frame in user_frames():
        in_library = frame.f_code.co_filename.startswith(_LIBRARIES)
        if in_library and (found_loop or frame.f_code.co_flags & inspect.CO_GENERATOR):
            continue
        found_loop = True
        local += _locals(frame)
        shared[id(frame.f_globals)] = frame.f_globals
    return local + [item for scope in shared.values() for item in list(scope.items())]


def _locals(frame: types.FrameType) -> list[tuple[str, object]]:
    scope = frame.f_locals
    items = list(scope.items())
    # Before Python 3.13 a function's frame keeps this copy, and with it all that is deleted later.
    # A fourth reference would be the script's own, from locals().
    is_copy = type(scope) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(scope) <= 3 and sys.gettrace() is None:
        scope.clear()
    return items


def reachable(roots: Iterable[tuple[str, object]]) -> Iterator[tuple[str, object]]:
    """Gives each object once, under its shortest name. It runs none of the objects' code."""
    queue = collections.deque((name, thing, 0) for name, thing in roots)
    # It keeps the objects alive, so that no id is used twice.
    seen: dict[int, object] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        name, thing, depth = queue.popleft()
        kind = type(thing)
        if id(thing) in seen or issubclass(kind, _CODE + _PLAIN):
            continue
        seen[id(thing)] = thing
        if str(kind.__module__).partition(".")[0] == __package__:
            continue
        yield name, thing
        if depth < _DEPTH:
            queue.extend((name + step, part, depth + 1) for step, part in _parts(thing))


def _parts(thing: object) -> list[tuple[str, object]]:
    # Another thread may change a container meanwhile.
    with contextlib.suppress(AttributeError, RuntimeError, TypeError):
        if issubclass(type(thing), dict):
            items = itertools.islice(dict.items(cast("dict[object, object]", thing)), _ITEMS)
            return [(f"[{key!r}]", item) for key, item in items if type(key) in (str, int)]
        if type(thing) in (list, tuple):
            elements = cast("list[object]", thing)[:_ITEMS]
            return [(f"[{index}]", item) for index, item in enumerate(elements)]
        attributes = object.__getattribute__(thing, "__dict__")
        # A scheduler's state_dict leaves out the optimizer that it refers to.
        skipped = {"optimizer"} if "last_epoch" in attributes else _OF_MODULES
        return [(f".{key}", item) for key, item in attributes.items() if key not in skipped]
    return []
