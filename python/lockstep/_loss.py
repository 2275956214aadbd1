"""What a loss function gives, and what an evaluation makes of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from . import _native, _random


@dataclasses.dataclass(frozen=True)
class Loss:
    """What a micro-batch gave, for a loss function that has more to say than its value."""

    value: Tensor
    """The mean over the micro-batch: a scalar."""
    _: dataclasses.KW_ONLY
    weight: float | Tensor | None = None
    """What that is a mean over, such as labelled tokens. Default: the number of samples."""
    metrics: Mapping[str, float | Tensor] = dataclasses.field(default_factory=dict)
    """Further scalar means, under the same names for every micro-batch."""
    predictions: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)
    """What `Run.evaluate` is to gather, such as a class for each sample. Training ignores it."""


class Scores(dict[str, float]):
    """An evaluation's weighted means by name: "loss", and each metric."""

    predictions: dict[str, Tensor]
    """Each of the loss's predictions, joined in the data's order, on the CPU."""


LossFunction: TypeAlias = Callable[[Any], Tensor | Loss]


def _tensors(field: str, values: object) -> dict[str, Tensor]:
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        _native.refuse(f"a Loss's {field} must be a dict with strings for keys")
    return {name: torch.as_tensor(value) for name, value in values.items()}


def for_engine(function: LossFunction) -> Callable[[Any], _native.LossFields]:
    def call(batch: object) -> _native.LossFields:
        _random.follow_torch()
        loss: object = function(batch)
        if isinstance(loss, Tensor):
            return loss, None, None, {}, {}
        if not isinstance(loss, Loss) or not isinstance(loss.value, Tensor):
            given = type(loss.value if isinstance(loss, Loss) else loss).__name__
            _native.refuse(f"the loss function gave a {given}; give a tensor, alone or in a Loss")
        weight = loss.weight
        return (
            loss.value,
            None if weight is None or isinstance(weight, Tensor) else float(weight),
            weight if isinstance(weight, Tensor) else None,
            _tensors("metrics", loss.metrics),
            _tensors("predictions", loss.predictions),
        )

    return call
