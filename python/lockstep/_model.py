"""An nn.Module as the engine sees it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import _compiling, _native

# By class name, since importing each would be slow.
_WRAPPED = "Lockstep reduces the gradients itself; give the Run the plain model"
_REFUSED = {
    "DistributedDataParallel": _WRAPPED,
    "DataParallel": _WRAPPED,
    "FullyShardedDataParallel": "each trainer must hold the whole model",
    "FSDPModule": "each trainer must hold the whole model",
    "SyncBatchNorm": "its collectives would not survive a regroup; use BatchNorm or GroupNorm",
}


def plain_name(name: str) -> str:
    """Without what torch.compile's wrappers add."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def _is_extra(name: str, value: object) -> bool:
    return not isinstance(value, Tensor) or name.endswith("_extra_state")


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
        self._buffers = [
            (child._buffers, name)
            for child in module.modules()
            for name in child._buffers
            if name not in child._non_persistent_buffers_set
        ]
        self._sparse = [
            child.weight
            for child in module.modules()
            if isinstance(child, nn.Embedding | nn.EmbeddingBag) and child.sparse
        ]

    def parameters(self) -> list[Tensor]:
        return list(self.module.parameters())

    def buffers(self) -> list[Tensor]:
        return [buffer for owner, name in self._buffers if (buffer := owner[name]) is not None]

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

    def restore_sparse_gradients(self) -> None:
        """They are reduced as dense ones, which SparseAdam would not take."""
        for weight in self._sparse:
            if weight.grad is not None:
                weight.grad = weight.grad.to_sparse(1)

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

    def state_dict(self) -> dict[str, Any]:
        module = self._model.module
        return {
            "frozen": [
                plain_name(name) for name, p in module.named_parameters() if not p.requires_grad
            ],
            "in_eval_mode": {
                plain_name(name) for name, child in module.named_modules() if not child.training
            },
            "extra": {
                plain_name(name): value
                for name, value in module.state_dict().items()
                if _is_extra(name, value)
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        module, frozen = self._model.module, set(state["frozen"])
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(plain_name(name) not in frozen)
        for name, child in module.named_modules():
            child.training = plain_name(name) not in state["in_eval_mode"]
        if state["extra"]:
            with torch.no_grad():
                self._model.load_state_dict(state["extra"])
