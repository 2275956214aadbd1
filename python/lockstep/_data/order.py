"""Adapts the user's sample order, the `order` argument of a Run, to the engine."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from .. import _native, _random

Order: TypeAlias = Callable[[int, torch.Tensor], torch.Tensor | Sequence[int] | Any]


def order_for_engine(order: Order) -> Callable[[int, int, int, int], list[int]]:
    """Wraps `order` so that it runs with the engine's seed, and its result is checked."""

    def call(epoch: int, first: int, count: int, seed: int) -> list[int]:
        _random.seed_all(seed)
        indices = torch.as_tensor(order(epoch, torch.arange(first, first + count)))
        if not indices.is_cpu:
            _native.refuse(
                "the order gave indices on a GPU, which is not seeded for it; use the CPU"
            )
        if indices.dim() != 1 or indices.is_floating_point() or indices.dtype == torch.bool:
            _native.refuse(
                f"the order gave {indices.dtype} of shape {list(indices.shape)}; "
                "give one whole number for each position"
            )
        return indices.tolist()

    return call
