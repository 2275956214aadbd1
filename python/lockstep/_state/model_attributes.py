"""Saves and loads the plain attributes of modules that a loop changes, such as a dropout's p."""

import functools
import inspect
import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .module_names import modules_by_name


def _is_plain(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    # NumPy's float64 is a float, but an enumeration would not come back as one.
    return value is None or type(value) in (bool, int, str) or isinstance(value, float)


def _lists_to_tuples(value: object) -> object:
    """Restores the tuples that JSON has turned into lists."""
    return tuple(map(_lists_to_tuples, value)) if isinstance(value, list) else value


@functools.cache
def _constructor_arguments(kind: type) -> set[str]:
    constructors = (base.__init__ for base in kind.__mro__ if issubclass(base, nn.Module))
    return {name for each in constructors for name in inspect.signature(each).parameters}


def _plain_attributes(model: nn.Module) -> Iterator[tuple[str, str, Any]]:
    """Yields the module's name, the key and the value of each attribute that counts as state."""
    for name, module in modules_by_name(model).items():
        own = vars(module)
        kind: type = type(module)
        # A cache stays on its trainer, and so must the attributes that describe it, such as its
        # length. So a module with a cache shares only its constructor's arguments.
        has_cache = module._non_persistent_buffers_set or any(
            isinstance(value, Tensor) for value in own.values()
        )
        for key, value in own.items():
            if key.startswith("_") or key == "training" or not _is_plain(value):
                continue
            if not has_cache or key in _constructor_arguments(kind):
                yield name, key, value


class ChangedAttributes:
    """Tracks the attributes that have changed since this object was made.

    The others are left out, since a script may give each process a value of its own.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._initial = {(name, key): value for name, key, value in _plain_attributes(model)}

    def encode(self) -> Tensor:
        changes = [
            (name, key, value)
            for name, key, value in _plain_attributes(self._model)
            if self._initial.get((name, key), ...) != value
        ]
        return torch.frombuffer(bytearray(json.dumps(changes), "ascii"), dtype=torch.uint8)

    def load(self, encoded: Tensor) -> None:
        modules = modules_by_name(self._model)
        for name, key, value in json.loads(bytes(encoded.tolist())):
            setattr(modules[name], key, _lists_to_tuples(value))
