"""An nn.Module as the engine sees it."""

import operator
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from . import _attributes, _compiling, _native, _process, _structure
from ._structure import plain_name

# By class name, since importing each would be slow.
_WRAPPED = "Lockstep reduces the gradients itself; give the Run the plain model"
_REFUSED = {
    "DistributedDataParallel": _WRAPPED,
    "DataParallel": _WRAPPED,
    "FullyShardedDataParallel": "each trainer must hold the whole model",
    "FSDPModule": "each trainer must hold the whole model",
    "SyncBatchNorm": "its collectives would not survive a regroup; use BatchNorm or GroupNorm",
}


def _is_extra(name: str, value: object) -> bool:
    return not isinstance(value, Tensor) or name.endswith("_extra_state")


class _Registered:
    """All that a module's tree has registered. Asking whether that has changed is quick."""

    def __init__(self, module: nn.Module) -> None:
        self._dicts: list[Any] = [
            registry
            for child in module.modules()
            for registry in (child._parameters, child._buffers, child._modules)
        ]
        # A dict's views follow it. A scripted module has no real dicts, so it is never current.
        self._is_plain = all(isinstance(registry, dict) for registry in self._dicts)
        self._views = [registry.values() for registry in self._dicts]
        self._names = list(chain.from_iterable(registry.keys() for registry in self._dicts))
        self._values = list(chain.from_iterable(self._views))

    def is_current(self) -> bool:
        return (
            self._is_plain
            and list(chain.from_iterable(self._dicts)) == self._names
            and all(map(operator.is_, chain.from_iterable(self._views), self._values))
        )


class Model:
    """Its state is the tensors of the module's state_dict, which is what an export holds."""

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            _native.refuse(f"the model is a {type(module).__name__}; give a torch.nn.Module")
        for name, child in module.named_modules():
            for kind in type(child).__mro__:
                if reason := _REFUSED.get(kind.__name__):
                    _native.refuse(f"{name or 'the model'} is a {kind.__name__}, but {reason}")
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if nn.parameter.is_lazy(tensor):
                _native.refuse(
                    f"the lazy {name} has no shape yet; run one forward pass before the Run"
                )
        self.module = module
        self._registered: _Registered | None = None
        # These buffers were registered as None at some time.
        self._declared: set[str] = set()

    def changed_tensors(self) -> list[list[tuple[str, Tensor]]] | None:
        """The parameters, buffers and unsaved buffers, or None if they are as at the last call."""
        if self._registered is not None and self._registered.is_current():
            return None
        self._registered = _Registered(self.module)
        parameters: list[tuple[str, Tensor]] = []
        buffers, unsaved = [], []
        for name, child in _structure.modules_by_name(self.module).items():
            for key, parameter in child._parameters.items():
                if parameter is not None:
                    parameters.append((_structure.join(name, key), parameter))
            for key, buffer in child._buffers.items():
                if buffer is None:
                    self._declared.add(_structure.join(name, key))
                elif key in child._non_persistent_buffers_set:
                    unsaved.append((_structure.join(name, key), buffer))
                else:
                    buffers.append((_structure.join(name, key), buffer))
        return [parameters, buffers, unsaved]

    def set_buffer(self, name: str, tensor: Tensor | None) -> None:
        owner, _, key = name.rpartition(".")
        buffers = _structure.modules_by_name(self.module)[owner]._buffers
        if tensor is None and name not in self._declared:
            buffers.pop(key, None)
        else:
            buffers[key] = tensor

    def names(self) -> list[str]:
        return list(self.state_dict())

    def enter_eval_mode(self) -> Callable[[], None]:
        modes = [(child, child.training) for child in self.module.modules()]

        def undo() -> None:
            self.module.train(modes[0][1])
            for child, training in modes:
                child.training = training

        self.module.eval()
        return undo

    def compiles(self) -> bool:
        return _compiling.has_compiled()

    def state_dict(self) -> dict[str, Tensor]:
        return {
            plain_name(name): value
            for name, value in self.module.state_dict().items()
            if not _is_extra(name, value)
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes any part of the module's state_dict."""
        whole = self.module.state_dict()
        names = {plain_name(name): name for name in whole}
        whole.update({names[name]: value for name, value in state.items()})
        self.module.load_state_dict(whole)


class ModelSettings:
    """The rest of a module that training depends on, and that a loop may change."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._initial = _structure.describe(model.module)
        self._attributes = _attributes.Attributes(model.module)

    def state_dict(self) -> dict[str, Any]:
        module = self._model.module
        return {
            "structure": _structure.changes(module, self._initial),
            "attributes": self._attributes.encode(),
            "frozen": {
                plain_name(name)
                for name, p in module.named_parameters(remove_duplicate=False)
                if not p.requires_grad
            },
            "in_eval_mode": {
                plain_name(name)
                for name, child in module.named_modules(remove_duplicate=False)
                if not child.training
            },
            "extra": {
                plain_name(name): value
                for name, value in sorted(module.state_dict().items())
                if _is_extra(name, value)
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        module, frozen = self._model.module, set(state["frozen"])
        # The first release's checkpoints have neither.
        if "structure" in state:
            _structure.apply(module, self._initial, state["structure"], _process.device())
            self._attributes.load(state["attributes"])
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(plain_name(name) not in frozen)
        for name, child in module.named_modules():
            child.training = plain_name(name) not in state["in_eval_mode"]
        if state["extra"]:
            with torch.no_grad():
                self._model.load_state_dict(state["extra"])
