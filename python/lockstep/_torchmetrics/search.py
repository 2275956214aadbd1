"""Finds the metrics that a loss function can reach.

Trainers match their metrics by name. So unlike the checks, this search ignores the loop's
variables, which differ between a trainer that has just joined and the others.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection, wrappers
from torchmetrics.metric import CompositionalMetric

from .. import _interpreter

# These keep nothing themselves, and pass every call on to the metrics within them.
PASS_THROUGH = (
    wrappers.ClasswiseWrapper,
    wrappers.MultioutputWrapper,
    wrappers.MultitaskWrapper,
    CompositionalMetric,
)

# These bound the time that a search takes. The modules within a module are always searched.
_MAX_DEPTH = 6
_MAX_ITEMS = 256
_MAX_OBJECTS = 20_000
_LEAVES = (Tensor, str, bytes, int, float, type(None), type, types.ModuleType)


@dataclasses.dataclass
class Found:
    metrics: dict[str, Metric] = dataclasses.field(default_factory=dict)
    collections: list[MetricCollection] = dataclasses.field(default_factory=list)


def find_metrics(loss: object, model: nn.Module) -> Found:
    """Names each metric by the shortest expression that leads to it."""
    found = Found()
    queue = collections.deque([("model", model, 0), ("loss", loss, 0)])
    # The dict keeps the objects alive, so that no id is used twice.
    seen: dict[int, object] = {}
    others = 0
    while queue and others < _MAX_OBJECTS:
        name, thing, depth = queue.popleft()
        kind = type(thing)
        if id(thing) in seen or issubclass(kind, _LEAVES):
            continue
        seen[id(thing)] = thing
        if issubclass(kind, nn.Module):
            children: Any = vars(thing)["_modules"].items()
            queue.extend((f"{name}.{key}", child, depth) for key, child in children)
        else:
            others += 1
        if isinstance(thing, MetricCollection):
            found.collections.append(thing)
        elif isinstance(thing, Metric) and not isinstance(thing, PASS_THROUGH):
            # Two functions may have variables of the same name.
            while name in found.metrics:
                name += "'"
            found.metrics[name] = thing
        elif depth < _MAX_DEPTH:
            queue.extend((path, child, depth + 1) for path, child in _referents(name, thing))
    return found


def _referents(name: str, thing: Any) -> Iterator[tuple[str, object]]:  # noqa: ANN401
    """Yields what the object refers to, without running any of its code."""
    kind = type(thing)
    if kind is types.FunctionType:
        yield from _variables(thing)
    elif kind is types.MethodType:
        yield from (("self", thing.__self__), (name, thing.__func__))
    elif kind is functools.partial:
        yield from ((name, thing.func), ("args", thing.args), *thing.keywords.items())
    elif issubclass(kind, dict):
        for key, item in list(itertools.islice(dict.items(thing), _MAX_ITEMS)):
            yield f"{name}[{key!r}]" if isinstance(key, str | int | tuple) else f"{name}[...]", item
    elif issubclass(kind, list | tuple):
        yield from ((f"{name}[{index}]", item) for index, item in enumerate(thing[:_MAX_ITEMS]))
    elif str(kind.__module__).partition(".")[0] != "lockstep":
        with contextlib.suppress(AttributeError, TypeError):
            for key, item in sorted(object.__getattribute__(thing, "__dict__").items()):
                # Most of a module's attributes are empty dicts of hooks.
                if key != "_modules" and not (isinstance(item, dict | set) and not item):
                    yield f"{name}.{key}", item
        for base in kind.__mro__:
            for key, item in vars(base).items():
                if type(item) is types.FunctionType and _interpreter.is_user_code(item.__code__):
                    yield f"{name}.{key}", item


def _variables(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable may have no value yet.
            yield name, cell.cell_contents
    yield "defaults", (function.__defaults__, function.__kwdefaults__)
    if not _interpreter.is_user_code(code):
        return
    names = sorted(set(_names_in(code)))
    for name in names:
        value = function.__globals__.get(name)
        yield name, value
        if isinstance(value, types.ModuleType):
            yield from ((f"{name}.{key}", vars(value).get(key)) for key in names)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
