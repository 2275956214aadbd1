"""The kinds for functions, classes and modules. Only the user's own are looked into."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import sys
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .. import followed, scopes
from ..record import Live, Node
from ..values import Lost, find, name_of
from .base import ABSENT, LIBRARY, UNCONCERNED_MODULES, Depth, Kind

if TYPE_CHECKING:
    from ..capture import Capture
    from ..restore import Restore

_LARGEST_CACHE = 1000


class Builtin(Kind):
    """This is for a function that is written in C."""

    name = "builtin"

    def _name(self, live: Live) -> list[str]:
        return [str(getattr(live, "__module__", "")), str(getattr(live, "__name__", ""))]

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        # A bound method, such as `losses.append`, may be the only way to its object.
        owner = getattr(live, "__self__", None)
        if getattr(live, "__name__", "") == "__next__":
            capture.uncounted.add(id(owner))
        is_bound = owner is not None and not issubclass(type(owner), types.ModuleType | type)
        fields = (
            {"__self__": capture.encode(owner)}
            if is_bound and not capture.context & LIBRARY
            else {}
        )
        return Node(self.name, origin, [self._name(live)], fields, [])

    def fields(self, live: Live) -> dict[str, Live]:
        return {"__self__": getattr(live, "__self__", None)}

    def fits(self, live: Live, node: Node) -> bool:
        return bool(self._name(live) == node.meta[0])

    def make(self, node: Node, restore: Restore) -> Live:
        if "__self__" in node.fields:
            owner = restore.value(node.fields["__self__"])
            return owner if owner is ABSENT else getattr(owner, node.meta[0][1], ABSENT)
        return find(node.meta[0]) or ABSENT

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        pass


def _code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_objects(constant)


def _place(code: types.CodeType) -> list[object]:
    """Returns what tells a function's code from any other, even a lambda's on the same line."""
    positions = code.co_positions() if code.co_name == "<lambda>" else ()
    columns = [column for _, _, column, _ in positions if column]
    return [code.co_qualname, code.co_firstlineno, columns[:2]]


def _find_code(module: str, place: list[object]) -> types.CodeType | None:
    """Looks within a followed module, or else within the library function that defines the code."""
    source = followed.files.get(getattr(sys.modules.get(module), "__file__", ""))
    outer = inspect.unwrap(find([module, str(place[0]).partition(".<locals>")[0]]))
    around = source.code if source else getattr(outer, "__code__", None)
    candidates = _code_objects(around) if around else ()
    return next((code for code in candidates if _place(code) == place), None)


class Function(Kind):
    """`meta` has the name, the code's module and place, and whether a new copy would do."""

    name = "function"

    def fields(self, live: Live) -> dict[str, Live]:
        fields = {"__defaults__": live.__defaults__, "__kwdefaults__": live.__kwdefaults__}
        return fields | {"__closure__": live.__closure__} | vars(live)

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        code, module = live.__code__, str(live.__globals__.get("__name__"))
        is_new = origin is None and capture.depth in (Depth.LIGHT, Depth.FULL)
        fields = self.fields(live)
        if followed.is_own(code):
            capture.context &= ~LIBRARY
        elif not is_new or "<" not in code.co_qualname or UNCONCERNED_MODULES.fullmatch(module):
            # A library's decorator may wrap a function of the user's.
            fields = {name: value for name, value in fields.items() if name == "__wrapped__"}
        can_be_copied = "__closure__" in fields
        if can_be_copied and code.co_freevars and is_new:
            # A copy could not share the variables of a function that is still running.
            running = (frame.f_code.co_qualname for frame in scopes.running_frames())
            can_be_copied = not any(code.co_qualname.startswith(f"{name}.") for name in running)
        encoded = {name: capture.encode(value) for name, value in fields.items()}
        return Node(
            self.name, origin, [name_of(live), module, _place(code), can_be_copied], encoded, []
        )

    def fits(self, live: Live, node: Node) -> bool:
        return bool([name_of(live), _place(live.__code__)] == [node.meta[0], node.meta[2]])

    def make(self, node: Node, restore: Restore) -> Live:
        name, module, place, can_be_copied = node.meta
        if type(found := find(name)) is types.FunctionType and self.fits(found, node):
            return found
        if can_be_copied and (code := _find_code(module, place)):
            closure = restore.value(node.fields["__closure__"])
            copy = types.FunctionType(code, vars(sys.modules[module]), closure=closure)
            copy.__module__, copy.__qualname__ = name
            return copy
        if UNCONCERNED_MODULES.fullmatch(module):
            return ABSENT
        raise Lost(f"the function {name[1]}, which the restarted script has not made")

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        for name, value in self.restored_fields(live, node, restore).items():
            if name != "__closure__":
                setattr(live, name, value)


class Cell(Kind):
    name = "cell"

    def fields(self, live: Live) -> dict[str, Live]:
        with contextlib.suppress(ValueError):
            return {"cell_contents": live.cell_contents}
        return {}

    def make(self, node: Node, restore: Restore) -> Live:
        return types.CellType()

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        for value in self.restored_fields(live, node, restore).values():
            live.cell_contents = value


class Partial(Kind):
    name = "partial"

    def fields(self, live: Live) -> dict[str, Live]:
        return {"func": live.func, "args": live.args, "keywords": live.keywords}

    def make(self, node: Node, restore: Restore) -> Live:
        return functools.partial(int)

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        fields = self.fields(live) | self.restored_fields(live, node, restore)
        live.__setstate__((*fields.values(), vars(live)))


class Cache(Kind):
    """This is for `functools.lru_cache`. The items are arguments and results in turns.

    Nothing but a call can fill such a cache. So a restore makes the calls, and then changes the
    results in place.
    """

    name = "cache"

    def fields(self, live: Live) -> dict[str, Live]:
        return {"__wrapped__": live.__wrapped__}

    def _keys(self, live: Live) -> list[Live] | None:
        """Returns the cached calls' arguments, unless they cannot be told."""
        tables = [
            part for part in gc.get_referents(live) if type(part) is dict and part is not vars(live)
        ]
        if len(tables) != 1 or len(tables[0]) > _LARGEST_CACHE or live.cache_parameters()["typed"]:
            return None
        keys = [key if type(key) is tuple else (key,) for key in tables[0]]
        # A bare object separates the keyword arguments.
        return None if any(type(part) is object for key in keys for part in key) else keys

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        node = self.node(live, origin, capture, name_of(live))
        code = getattr(inspect.unwrap(live), "__code__", None)
        if capture.depth == Depth.BASELINE:
            capture.marks[number] = live.cache_info().misses
        has_changed = capture.mark_of(origin) != live.cache_info().misses
        if capture.depth == Depth.FULL and code and followed.is_own(code) and has_changed:
            for key in self._keys(live) or ():
                node.items.extend((capture.encode(key), capture.encode(live(*key))))
        return node

    def fits(self, live: Live, node: Node) -> bool:
        return bool(name_of(live) == node.meta[1])

    def make(self, node: Node, restore: Restore) -> Live:
        return find(node.meta[1]) or super().make(node, restore)

    def match(self, live: Live, node: Node, restore: Restore) -> None:
        super().match(live, node, restore)
        for key, result in zip(node.items[::2], node.items[1::2], strict=True):
            if (arguments := restore.key(key)) is not ABSENT:
                restore.match(result, live(*arguments))

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        for key, result in zip(node.items[::2], node.items[1::2], strict=True):
            wanted, cached = restore.value(result), live(*restore.value(key))
            if not _is_same(wanted, cached):
                raise Lost("a cache whose function now gives another result")


def _is_same(a: Live, b: Live) -> bool:
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(_is_same, a, b))
    return a is b or a is ABSENT or (type(a) is type(b) and (a == b) is True)


class _Namespace(Kind):
    """A library's class or module holds state only where the user's code may have put it."""

    def is_own(self, live: Live) -> bool:
        raise NotImplementedError

    def label(self, live: Live) -> list[str]:
        raise NotImplementedError

    def fields(self, live: Live) -> dict[str, Live]:
        attributes = vars(live)
        if self.is_own(live):
            return {
                name: value
                for name, value in attributes.items()
                if not scopes.is_plain_definition(name, value) and not _is_reserved(name)
            }
        names = followed.assigned_attributes & attributes.keys()
        return {name: attributes[name] for name in names if not callable(attributes[name])}

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        fields = {}
        is_in_view = self.is_own(live) or self.name == "module" or not capture.context & LIBRARY
        if capture.depth >= Depth.BASELINE and is_in_view:
            capture.context = 0 if self.is_own(live) else LIBRARY
            fields = {name: capture.encode(value) for name, value in self.fields(live).items()}
        return Node(self.name, origin, [self.label(live)], fields, [])

    def fits(self, live: Live, node: Node) -> bool:
        return bool(self.label(live) == node.meta[0])

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        for name, value in self.restored_fields(live, node, restore).items():
            # An enum's members and a built-in class's attributes cannot be set, nor have changed.
            with contextlib.suppress(AttributeError, TypeError):
                setattr(live, name, value)


def _is_reserved(name: str) -> bool:
    return (name.startswith("_") and name.endswith("_")) or name == "_abc_impl"


class Class(_Namespace):
    name = "class"

    def is_own(self, live: Live) -> bool:
        return live.__module__ == "__main__" or live.__module__ in followed.own_modules()

    def label(self, live: Live) -> list[str]:
        return name_of(live)

    def make(self, node: Node, restore: Restore) -> Live:
        return find(node.meta[0]) or ABSENT


class Module(_Namespace):
    """The user's own modules are scopes, so they count as a library's here."""

    name = "module"

    def is_own(self, live: Live) -> bool:
        return False

    def label(self, live: Live) -> list[str]:
        return [str(vars(live).get("__name__"))]

    def fields(self, live: Live) -> dict[str, Live]:
        is_scope = vars(live).get("__file__") in followed.files or live is sys
        return {} if is_scope else super().fields(live)

    def make(self, node: Node, restore: Restore) -> Live:
        return sys.modules.get(node.meta[0][0], ABSENT)
