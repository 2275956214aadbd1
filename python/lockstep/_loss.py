"""The results of a loss function and of an evaluation, and how the engine calls the former."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from . import _native, _random


@dataclasses.dataclass(frozen=True)
class Loss:
    """The result for one micro-batch. A loss function may return this in place of a tensor."""

    value: Tensor
    """The mean loss over the micro-batch, as a scalar."""
    _: dataclasses.KW_ONLY
    weight: float | Tensor | None = None
    """The count that `value` is a mean over, such as of labelled tokens. Default: the samples."""
    metrics: Mapping[str, float | Tensor] = dataclasses.field(default_factory=dict)
    """Further scalar means, under the same names for every micro-batch."""
    predictions: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)
    """Tensors for `Run.evaluate` to gather, such as each sample's class. Training ignores them."""


class Scores(dict[str, float]):
    """An evaluation's weighted means by name: "loss", and each metric."""

    predictions: dict[str, Tensor]
    """Each of the loss's predictions, joined in the data's order, on the CPU."""


LossFunction: TypeAlias = Callable[[Any], Tensor | Loss]


def _named_tensors(field: str, values: object) -> dict[str, Tensor]:
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        _native.refuse(f"a Loss's {field} must be a dict with strings for keys")
    return {name: torch.as_tensor(value) for name, value in values.items()}


def for_engine(
    function: LossFunction, objective_of: Callable[[Tensor], Tensor] = lambda value: value
) -> Callable[[Any], _native.LossFields]:
    """Wraps the user's loss function so that it returns the tuple that `_native` takes.

    `objective_of` turns the loss into the tensor that the backward pass starts from.
    """

    def call(batch: object) -> _native.LossFields:
        _random.seed_from_torch()
        loss: object = function(batch)
        if isinstance(loss, Tensor):
            return loss, None, None, {}, {}, objective_of(loss)
        if not isinstance(loss, Loss) or not isinstance(loss.value, Tensor):
            given = type(loss.value if isinstance(loss, Loss) else loss).__name__
            _native.refuse(f"the loss function gave a {given}; give a tensor, alone or in a Loss")
        weight = loss.weight
        return (
            loss.value,
            None if weight is None or isinstance(weight, Tensor) else float(weight),
            weight if isinstance(weight, Tensor) else None,
            _named_tensors("metrics", loss.metrics),
            _named_tensors("predictions", loss.predictions),
            objective_of(loss.value),
        )

    return call
