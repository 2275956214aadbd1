"""Adapts the registered objects and `Run.values` to `_native.Part`."""

import collections
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import _native
from . import serialization


class Stateful(Protocol):
    """An object that follows PyTorch's convention for saving and loading its state."""

    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...  # noqa: ANN401


class Part:
    """Implements `_native.Part` for a Stateful, by serializing its state_dict."""

    def __init__(self, name: str, stateful: Stateful, device: torch.device) -> None:
        if not all(
            callable(getattr(stateful, method, None))
            for method in ("state_dict", "load_state_dict")
        ):
            _native.refuse(
                f"the state {name!r} is a {type(stateful).__name__}, which lacks state_dict() or "
                "load_state_dict(); plain values belong in run.values"
            )
        self._name, self._stateful, self._device = name, stateful, device
        self.state_dict()  # This refuses a state that cannot be saved, before any training.

    def state_dict(self) -> dict[str, Tensor]:
        return serialization.encode(self._stateful.state_dict(), self._name, self._device)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._stateful.load_state_dict(
            serialization.decode(state, self._device, self._stateful.state_dict)
        )


class Values:
    """Implements `_native.Part` for `Run.values`, and calls `on_load` after each load."""

    def __init__(self, device: torch.device, on_load: Callable[[], None]) -> None:
        self.values: dict[str, Any] = {}
        self._device, self._on_load = device, on_load

    def state_dict(self) -> dict[str, Tensor]:
        return serialization.encode(self.values, "values", self._device) if self.values else {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        values = serialization.decode(state, self._device, lambda: self.values) if state else {}
        _refill(self.values, values, set())
        self._on_load()


def _refill(old: Any, new: Any, reused: set[int]) -> Any:  # noqa: ANN401
    """Returns `new`, but within the containers of `old`, as the script may have names for those.

    `reused` has the ids of the containers that are taken, since each can hold only one value.
    """
    if type(old) is not type(new) or not isinstance(old, dict | list | set | collections.deque):
        return new
    if id(old) in reused:
        return new
    reused.add(id(old))
    if isinstance(old, dict):
        new = {key: _refill(old.get(key), item, reused) for key, item in new.items()}
    old.clear()
    (old.update if isinstance(old, dict | set) else old.extend)(new)
    return old
