"""The user's objects as parts of the engine's state."""

import collections
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from . import _native, _tree
from ._structure import plain_name

# These choose how an update is computed, not which.
IMPLEMENTATIONS = ("foreach", "fused", "capturable")
_NO_SETTINGS = {"params", "param_names", "initial_lr", *IMPLEMENTATIONS}


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...  # noqa: ANN401


class Part:
    def __init__(self, name: str, thing: Stateful, device: torch.device) -> None:
        if not all(
            callable(getattr(thing, method, None)) for method in ("state_dict", "load_state_dict")
        ):
            _native.refuse(
                f"the state {name!r} is a {type(thing).__name__}, which lacks state_dict() or "
                "load_state_dict(); plain values belong in run.values"
            )
        self._name, self._thing, self._device = name, thing, device
        self.state_dict()  # What cannot be saved is refused before any training.

    def state_dict(self) -> dict[str, Tensor]:
        return _tree.encode(self._thing.state_dict(), self._name, self._device)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._thing.load_state_dict(_tree.decode(state, self._device, self._thing.state_dict))


class Values:
    def __init__(self, device: torch.device, on_load: Callable[[], None]) -> None:
        self.values: dict[str, Any] = {}
        self._device, self._on_load = device, on_load

    def state_dict(self) -> dict[str, Tensor]:
        return _tree.encode(self.values, "values", self._device) if self.values else {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        values = _tree.decode(state, self._device, lambda: self.values) if state else {}
        _refill(self.values, values, set())
        self._on_load()


def _refill(old: Any, new: Any, used: set[int]) -> Any:  # noqa: ANN401
    """Keeps the containers that are there, since the script may have names for them."""
    if type(old) is not type(new) or not isinstance(old, dict | list | set | collections.deque):
        return new
    if id(old) in used:
        return new
    used.add(id(old))
    if isinstance(old, dict):
        new = {key: _refill(old.get(key), item, used) for key, item in new.items()}
    old.clear()
    (old.update if isinstance(old, dict | set) else old.extend)(new)
    return old


class Optimizer:
    """Adds to an optimizer's state_dict which parameters its groups hold, as a loop may add one."""

    def __init__(self, optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
        kind = type(optimizer).__name__
        if not all(hasattr(optimizer, name) for name in ("param_groups", "state", "step")):
            _native.refuse(f"the optimizer is a {kind}; give a torch.optim.Optimizer")
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            _native.refuse(
                f"{kind} needs a closure, but a step has one gradient; choose another optimizer"
            )
        self._optimizer = optimizer
        self._model = model
        # It has every parameter that the model was seen with, as a loop may replace some.
        self._seen = WeakIdKeyDictionary(dict.fromkeys(model.parameters()))

    def describe(self, name: str) -> dict[str, str]:
        """What a checkpoint would overwrite in silence, if the script now asked for another."""
        facts = {name: type(self._optimizer).__name__}
        for index, group in enumerate(self._optimizer.param_groups):
            for key, value in group.items():
                first = group.get(f"initial_{key}", value)
                if key not in _NO_SETTINGS and isinstance(first, int | float | tuple):
                    facts[f"{name}.{index}.{key}"] = str(first)
        return facts

    def _parameters(self) -> dict[str, nn.Parameter]:
        named = self._model.named_parameters(remove_duplicate=False)
        return {plain_name(name): parameter for name, parameter in named}

    def _group_members(self) -> list[list[str | None]]:
        """A parameter that has left the model has no name."""
        names = {p: name for name, p in sorted(self._parameters().items(), reverse=True)}
        self._seen.update(dict.fromkeys(names))
        groups = [group["params"] for group in self._optimizer.param_groups]
        for parameter in (p for group in groups for p in group if p not in self._seen):
            _native.refuse(
                f"the optimizer has a parameter of shape {list(parameter.shape)} that is not in "
                "the model, so its gradient would not be reduced; put all that is trained into "
                "one module, such as a ModuleDict"
            )
        return [[names.get(parameter) for parameter in group] for group in groups]

    def _placeholder(self) -> nn.Parameter:
        """It stands for a parameter that has left the model, and so gets no more gradients."""
        parameter = nn.Parameter(torch.empty(0))
        self._seen[parameter] = None
        return parameter

    def state_dict(self) -> dict[str, Any]:
        state = {**self._optimizer.state_dict(), "group_members": self._group_members()}
        on_cpu = all(parameter.is_cpu for parameter in self._model.parameters())
        return state if on_cpu else state | {"on_gpu": True}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        members, from_gpu = state.pop("group_members"), state.pop("on_gpu", False)
        # The state may come from another kind of device, whose implementation would not work here.
        for saved, own in zip(state["param_groups"], self._optimizer.param_groups, strict=False):
            saved.update({key: own[key] for key in IMPLEMENTATIONS if key in own})
        if members != self._group_members():
            by_name = self._parameters()
            self._optimizer.param_groups[:] = [
                {"params": [by_name[name] if name else self._placeholder() for name in group]}
                for group in members
            ]
        self._optimizer.load_state_dict(state)
        # That casts most tensors to the parameter's type and device, whatever they had been. Its
        # choice of device stands for a CPU job's, and for a step count, which follows `fused`.
        groups = self._optimizer.param_groups
        for index, parameter in enumerate(p for group in groups for p in group["params"]):
            for key, value in state.get("state", {}).get(index, {}).items():
                slots = self._optimizer.state[parameter]
                if isinstance(value, Tensor | str) and type(slots.get(key)) is type(value):
                    if isinstance(value, Tensor) and (key == "step" or not from_gpu):
                        value = value.to(slots[key].device)
                    slots[key] = value
