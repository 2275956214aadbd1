"""Fingerprints one iteration, so that a resumed process can prove that it repeats it."""

import functools
import json
import math
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from . import loaders, randomness
from .record import Live, Record, checksum

Fingerprint = dict[str, Any]

# Kernels that are not deterministic may differ by this share in a loss, and in the weights' norm.
TOLERANCE = 1e-3
_MOST_NOTED = 64


def watched(record: Record) -> list[int]:
    """Returns the nodes that are parameters, buffers and optimizers."""
    numbers = []
    for number, node in enumerate(record.nodes):
        if node.kind == "optimizer":
            numbers.append(number)
        elif node.kind == "model":
            for table in filter(None, map(node.fields.get, ("_parameters", "_buffers"))):
                entries = record.nodes[table[0]].items[1::2]
                numbers += [entry[0] for entry in entries if entry and type(entry[0]) is int]
    return list(dict.fromkeys(numbers))


def _local(tensor: Tensor) -> Tensor:
    local: Tensor = getattr(tensor, "_local_tensor", tensor).detach()
    return local


def _is_readable(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_meta and not tensor.is_nested
    return is_dense and type(tensor) is Tensor and tensor.untyped_storage().nbytes() > 0


def _digest(value: Live) -> str:
    if isinstance(value, Tensor):
        if not _is_readable(value := _local(value)):
            return ""
        return checksum(value.contiguous().view(-1).view(torch.uint8))
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return f"{zlib.crc32(' '.join(map(_digest, value)).encode()):08x}"
    return repr(value) if type(value) in (int, float, str) else ""


class Witness:
    """Watches from its making until finish()."""

    def __init__(self, objects: Mapping[int, Live]) -> None:
        self._objects = objects
        self._inputs: list[str] = []
        self._losses: list[Tensor] = []
        self._backward = backward = torch.autograd.backward

        @functools.wraps(backward)
        def note_loss(tensors: Live, *arguments: Live, **options: Live) -> None:
            is_loss = isinstance(tensors, Tensor) and tensors.numel() == 1
            if is_loss and len(self._losses) < _MOST_NOTED:
                self._losses.append(_local(tensors).clone())
            backward(tensors, *arguments, **options)

        torch.autograd.backward = note_loss
        loaders.on_batch = self._note_batch

    def _note_batch(self, batch: Live) -> None:
        if len(self._inputs) < _MOST_NOTED:
            self._inputs.append(_digest(batch))

    def cancel(self) -> None:
        torch.autograd.backward = self._backward
        loaders.on_batch = None

    def finish(self) -> Fingerprint:
        self.cancel()
        tensors = {str(n): live for n, live in self._objects.items() if isinstance(live, Tensor)}
        optimizers = [live for live in self._objects.values() if not isinstance(live, Tensor)]
        groups = [group for live in optimizers for group in vars(live).get("param_groups", ())]
        states = randomness.global_states()
        fingerprint: Fingerprint = {
            "inputs": self._inputs,
            "generators": {
                name: zlib.crc32(json.dumps(state).encode()) for name, state in states.items()
            },
            "learning rates": [repr(float(group.get("lr") or 0)) for group in groups],
            "losses": [loss.item().real for loss in self._losses],
            "weights": {number: _digest(tensor) for number, tensor in tensors.items()},
        }
        on_gpus = [_local(tensor) for tensor in tensors.values() if not tensor.is_cpu]
        if on_gpus and not torch.are_deterministic_algorithms_enabled():
            norms = (t.float().norm() for t in on_gpus if t.is_floating_point() and _is_readable(t))
            fingerprint["norm"] = float(sum(norms))
        return fingerprint


def _is_close(a: float, b: float, tolerance: float) -> bool:
    return (math.isnan(a) and math.isnan(b)) or math.isclose(a, b, rel_tol=tolerance)


def difference(
    then: Fingerprint, now: Fingerprint, exactly: bool, record: Record | None = None
) -> str | None:
    """Says what differs first, if anything does. `record` has the names of the weights."""
    if then["inputs"] != now["inputs"]:
        return "its batches differ"
    for name, state in then["generators"].items():
        if now["generators"].get(name) != state:
            return f"the generator of {name} differs after it"
    if then["learning rates"] != now["learning rates"]:
        rates = (", ".join(side["learning rates"]) for side in (now, then))
        return "its learning rate is {}, but was {}".format(*rates)
    if len(then["losses"]) != len(now["losses"]):
        return f"it has {len(now['losses'])} backward passes, but had {len(then['losses'])}"
    for old, new in zip(then["losses"], now["losses"], strict=True):
        if not _is_close(old, new, 0 if exactly else TOLERANCE):
            return f"its loss is {new!r}, but was {old!r}"
    if not exactly:
        is_close = _is_close(then["norm"], now.get("norm", math.inf), TOLERANCE)
        return None if is_close else "the weights differ after it"
    for number, digest in then["weights"].items():
        if now["weights"].get(number, digest) != digest:
            name = f"`{record.name(int(number))}`" if record else "a parameter"
            return f"{name} differs after it"
    return None
