"""Adapts an nn.Module to `_native.Model`."""

import operator
from collections.abc import Callable
from itertools import chain
from typing import Any

from torch import Tensor, nn

from .. import _native, _torch_compile
from . import pickled_weights
from .module_names import modules_by_name, plain_name, qualified_name

_NO_WRAPPER = "Lockstep reduces the gradients itself; give the Run the plain model"
# The reasons are listed by class name, since importing the classes would be slow.
_REFUSED_MODULES = {
    "DistributedDataParallel": _NO_WRAPPER,
    "DataParallel": _NO_WRAPPER,
    "FullyShardedDataParallel": "each trainer must hold the whole model",
    "FSDPModule": "each trainer must hold the whole model",
    "SyncBatchNorm": "its collectives would not survive a regroup; use BatchNorm or GroupNorm",
}


def is_extra_state(name: str, value: object) -> bool:
    """Returns whether an entry of a module's state_dict is neither a parameter nor a buffer."""
    return not isinstance(value, Tensor) or name.endswith("_extra_state")


class _RegistrySnapshot:
    """Remembers a model's parameters, buffers and submodules, to tell quickly if any changed."""

    def __init__(self, module: nn.Module) -> None:
        self._dicts: list[Any] = [
            registry
            for child in module.modules()
            for registry in (child._parameters, child._buffers, child._modules)
        ]
        # A dict's views show its later changes. A scripted module has no real dicts, so its
        # snapshot never counts as current.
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
    """Implements `_native.Model`. worker/state/model.h has the contracts of its methods.

    Its state is the tensors of the module's state_dict, which is also what an export holds.
    """

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            _native.refuse(f"the model is a {type(module).__name__}; give a torch.nn.Module")
        for name, child in module.named_modules():
            for kind in type(child).__mro__:
                if reason := _REFUSED_MODULES.get(kind.__name__):
                    _native.refuse(f"{name or 'the model'} is a {kind.__name__}, but {reason}")
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if nn.parameter.is_lazy(tensor):
                _native.refuse(
                    f"the lazy {name} has no shape yet; run one forward pass before the Run"
                )
        self.module = module
        self._snapshot: _RegistrySnapshot | None = None
        # These buffers were registered as None at some time.
        self._optional_buffers: set[str] = set()

    def changed_tensors(self) -> list[list[tuple[str, Tensor]]] | None:
        """Returns the parameters, buffers and unsaved buffers, or None if they are the same."""
        if self._snapshot is not None and self._snapshot.is_current():
            return None
        self._snapshot = _RegistrySnapshot(self.module)
        parameters: list[tuple[str, Tensor]] = []
        buffers, unsaved = [], []
        for name, child in modules_by_name(self.module).items():
            for key, parameter in child._parameters.items():
                if parameter is not None:
                    parameters.append((qualified_name(name, key), parameter))
            for key, buffer in child._buffers.items():
                if buffer is None:
                    self._optional_buffers.add(qualified_name(name, key))
                elif key in child._non_persistent_buffers_set:
                    unsaved.append((qualified_name(name, key), buffer))
                else:
                    buffers.append((qualified_name(name, key), buffer))
        return [parameters, buffers, unsaved]

    def set_buffer(self, name: str, tensor: Tensor | None) -> None:
        owner, _, key = name.rpartition(".")
        buffers = modules_by_name(self.module)[owner]._buffers
        if tensor is None and name not in self._optional_buffers:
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
        return _torch_compile.has_compiled()

    def unpickle(self, contents: memoryview) -> dict[str, Tensor] | str:
        return pickled_weights.read(contents)

    def state_dict(self) -> dict[str, Tensor]:
        return {
            plain_name(name): value
            for name, value in self.module.state_dict().items()
            if not is_extra_state(name, value)
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Loads the given entries of the module's state_dict, and leaves the others alone."""
        whole = self.module.state_dict()
        names = {plain_name(name): name for name in whole}
        whole.update({names[name]: value for name, value in state.items()})
        self.module.load_state_dict(whole)
