"""Packs tensors and plain values, in any nesting, into one tensor of bytes, without pickle."""

from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from .._state import serialization

_CPU = torch.device("cpu")


def pack(tree: object, owner: str) -> Tensor:
    """`owner` names the tree in the error for a value that cannot be packed."""
    tensors = {
        name: tensor.to(_CPU, memory_format=torch.contiguous_format, copy=True)
        for name, tensor in serialization.encode(tree, owner, _CPU).items()
    }
    return torch.frombuffer(bytearray(safetensors.torch.save(tensors)), dtype=torch.uint8)


def unpack(packed: Tensor) -> Any:  # noqa: ANN401
    """Returns the tree, with all its tensors on the CPU."""
    tensors = safetensors.torch.load(packed.cpu().numpy().tobytes())
    return serialization.decode(tensors, _CPU, lambda: None)
