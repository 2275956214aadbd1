"""Saves and loads an optimizer across changes of its groups and of the device."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .. import _native
from .module_names import plain_name

# These keys of a group choose how an update is computed, and not what it is.
IMPLEMENTATION_KEYS = ("foreach", "fused", "capturable")
_NOT_IN_FINGERPRINT = {"params", "param_names", "initial_lr", *IMPLEMENTATION_KEYS}


class OptimizerState:
    """A Stateful that adds the names of each group's parameters to an optimizer's state_dict.

    A loop may add a group or replace a parameter, and a joiner must then regroup its own alike.
    """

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
        # This has every parameter that the model has ever had, as a loop may replace some.
        self._seen = WeakIdKeyDictionary(dict.fromkeys(model.parameters()))

    def fingerprint(self, name: str) -> dict[str, str]:
        """Returns the class and the initial settings, as entries of the job's fingerprint.

        If the script changed one of them, loading a checkpoint would silently undo the change.
        """
        entries = {name: type(self._optimizer).__name__}
        for index, group in enumerate(self._optimizer.param_groups):
            for key, value in group.items():
                first = group.get(f"initial_{key}", value)
                if key not in _NOT_IN_FINGERPRINT and isinstance(first, int | float | tuple):
                    entries[f"{name}.{index}.{key}"] = str(first)
        return entries

    def _parameters(self) -> dict[str, nn.Parameter]:
        named = self._model.named_parameters(remove_duplicate=False)
        return {plain_name(name): parameter for name, parameter in named}

    def _group_members(self) -> list[list[str | None]]:
        """Returns the names of each group's parameters, with None for one that left the model."""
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
        """Returns a stand-in for a parameter that has left the model, and so gets no gradients."""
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
            saved.update({key: own[key] for key in IMPLEMENTATION_KEYS if key in own})
        if members != self._group_members():
            by_name = self._parameters()
            self._optimizer.param_groups[:] = [
                {"params": [by_name[name] if name else self._placeholder() for name in group]}
                for group in members
            ]
        self._optimizer.load_state_dict(state)
        # PyTorch has cast most tensors to their parameter's type and device, so the saved ones are
        # put back. Its choice of device is kept for a state from a CPU job, which cannot say what
        # belongs on a GPU, and for a step count, whose device depends on `fused`.
        groups = self._optimizer.param_groups
        for index, parameter in enumerate(p for group in groups for p in group["params"]):
            for key, value in state.get("state", {}).get(index, {}).items():
                loaded = self._optimizer.state[parameter]
                if isinstance(value, Tensor | str) and type(loaded.get(key)) is type(value):
                    if isinstance(value, Tensor) and (key == "step" or not from_gpu):
                        value = value.to(loaded[key].device)
                    loaded[key] = value
