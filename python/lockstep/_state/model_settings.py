"""Saves and loads what a loop may change about a model, apart from its tensors' values."""

from typing import Any

import torch

from .. import _process
from . import model_structure
from .model import Model, is_extra_state
from .model_attributes import ChangedAttributes
from .module_names import plain_name


class ModelSettings:
    """A Stateful for the structure, attributes, frozen parameters, modes and extra state."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._initial = model_structure.describe(model.module)
        self._attributes = ChangedAttributes(model.module)

    def state_dict(self) -> dict[str, Any]:
        module = self._model.module
        return {
            "structure": model_structure.changes(module, self._initial),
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
                if is_extra_state(name, value)
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        module, frozen = self._model.module, set(state["frozen"])
        # The first release's checkpoints have neither the structure nor the attributes.
        if "structure" in state:
            model_structure.apply(module, self._initial, state["structure"], _process.device())
            self._attributes.load(state["attributes"])
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(plain_name(name) not in frozen)
        for name, child in module.named_modules():
            child.training = plain_name(name) not in state["in_eval_mode"]
        if state["extra"]:
            with torch.no_grad():
                self._model.load_state_dict(state["extra"])
