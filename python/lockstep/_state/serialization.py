"""Turns what a state_dict() returns into named tensors and back, without pickle.

The tensors keep their paths as names, as in "state.0.exp_avg". The rest becomes JSON in one more
tensor. There, null, booleans, numbers and strings stand for themselves, and anything else is a list
that begins with its kind. Decoding builds nothing but those kinds, whatever it is given.

Checkpoints hold this format, so every release must be able to decode what earlier ones encoded.
"""

import collections
import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _native
from .._loss import Scores

STRUCTURE_KEY = "_structure"
# These record where a tensor was. A job on CPUs cannot say where it would be in a job on GPUs.
_ON_GPU, _KEPT_ON_HOST, _FROM_CPU_JOB = True, None, False
_SEQUENCES: dict[str, type[Any]] = {"list": list, "tuple": tuple, "size": torch.Size}
_SETS: dict[str, type[Any]] = {"set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type[Any]] = {
    "dict": dict,
    "ordered_dict": collections.OrderedDict,
    "counter": collections.Counter,
    "defaultdict": collections.defaultdict,
}
_KINDS = {kind: name for name, kind in (_SEQUENCES | _SETS | _MAPPINGS).items()}
_KINDS[Scores] = "dict"


class _Encoder:
    def __init__(self, owner: str, device: torch.device) -> None:
        self.owner = owner
        self.device = device
        self.tensors: dict[str, Tensor] = {}

    def add(self, tensor: Tensor, path: tuple[object, ...]) -> str:
        """Stores the tensor under a name that is not taken yet, and returns that name."""
        name = ".".join(map(str, path)).encode(errors="replace").decode()
        while name in self.tensors or name in (STRUCTURE_KEY, "__metadata__"):
            name += "_"
        self.tensors[name] = tensor.detach().resolve_conj().resolve_neg()
        return name

    def encode(self, value: Any, path: tuple[object, ...]) -> object:  # noqa: ANN401
        kind = _KINDS.get(type(value))
        if value is None or type(value) in (bool, int, float, str):
            return value
        if kind in _MAPPINGS:
            return [
                kind,
                *(
                    [self.encode(key, path), self.encode(item, (*path, key))]
                    for key, item in value.items()
                ),
            ]
        if kind in _SETS:
            # The order of a set differs between processes.
            return [kind, *sorted((self.encode(item, path) for item in value), key=json.dumps)]
        if kind or type(value) is collections.deque:
            items = [self.encode(item, (*path, index)) for index, item in enumerate(value)]
            return [kind, *items] if kind else ["deque", value.maxlen, *items]
        if isinstance(value, Tensor) and value.is_sparse:
            value = value.coalesce()
            return [
                "sparse",
                list(value.shape),
                *(self.encode(part, path) for part in (value.indices(), value.values())),
            ]
        if isinstance(value, Tensor):
            # A fused optimizer needs its state to be laid out like the parameter.
            strides = (
                None if value.is_contiguous() else torch.empty_like(value, device="meta").stride()
            )
            on_host = _FROM_CPU_JOB if self.device.type == "cpu" else _KEPT_ON_HOST
            return ["tensor", self.add(value, path), on_host if value.is_cpu else _ON_GPU, strides]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            return [
                "array",
                self.add(torch.from_numpy(np.array(value, order="C")), path),
                np.isscalar(value),
            ]
        if isinstance(value, bytes):
            return ["bytes", value.hex()]
        if isinstance(value, torch.dtype):
            return ["dtype", str(value).removeprefix("torch.")]
        if not inspect.isroutine(value):
            place = self.owner + "".join(f"[{key!r}]" for key in path)
            _native.refuse(
                f"the state {place} is a {type(value).__name__}, which only pickle could carry; "
                "use tensors, arrays, numbers, strings and containers of them"
            )
        return ["function"]


class _Decoder:
    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self.tensors = tensors
        self.device = device

    def tensor(self, name: str, on_device: bool, strides: list[int] | None) -> Tensor:
        tensor = self.tensors[name]
        device = self.device if on_device else torch.device("cpu")
        if strides is not None:
            return torch.empty_strided(
                tensor.shape, strides, dtype=tensor.dtype, device=device
            ).copy_(tensor)
        # A tensor that does not own its memory is a view into a checkpoint's file.
        return tensor.to(device, copy=not tensor.untyped_storage().resizable())

    def decode(self, node: Any, own: Callable[[], Any]) -> Any:  # noqa: ANN401
        """`own` returns the receiver's value in this place, which supplies any functions."""

        def within(key: object) -> Callable[[], Any]:
            return lambda: own()[key]

        match node:
            case None | bool() | int() | float() | str():
                return node
            case [kind, *pairs] if kind in _MAPPINGS:
                mapping = _MAPPINGS[kind]()
                if kind == "defaultdict":
                    mapping.default_factory = _or_none(lambda: own().default_factory)
                for encoded_key, item in pairs:
                    key = self.decode(encoded_key, own)
                    mapping[key] = self.decode(item, within(key))
                return mapping
            case [kind, *items] if kind in _SEQUENCES or kind in _SETS:
                return (_SEQUENCES | _SETS)[kind](
                    self.decode(item, within(index)) for index, item in enumerate(items)
                )
            case ["deque", longest, *items]:
                return collections.deque(self.decode(["list", *items], own), longest)
            case ["sparse", shape, *parts]:
                indices, values = self.decode(["list", *parts], own)
                return torch.sparse_coo_tensor(
                    indices, values, shape, check_invariants=True
                ).coalesce()
            case ["tensor", name, place, strides]:
                if place is _FROM_CPU_JOB and self.device.type != "cpu":
                    place = isinstance(mine := _or_none(own), Tensor) and not mine.is_cpu
                return self.tensor(name, place is _ON_GPU, strides)
            case ["array", name, scalar]:
                array = self.tensors[name].cpu().clone().numpy()
                return array[()] if scalar else array
            case ["bytes", digits]:
                return bytes.fromhex(digits)
            case ["dtype", name] if isinstance(dtype := vars(torch).get(name), torch.dtype):
                return dtype
            case ["function"] if inspect.isroutine(function := _or_none(own)):
                return function
            case ["function"]:
                raise ValueError("the state has a function where this trainer's own has none")
        raise ValueError(f"the state holds {str(node)[:60]}, which is of no known kind")


def _or_none(get: Callable[[], Any]) -> Any:  # noqa: ANN401
    try:
        return get()
    except (AttributeError, LookupError, TypeError):
        return None


def encode(tree: object, owner: str, device: torch.device) -> dict[str, Tensor]:
    """Returns the tree's own tensors, and not copies. `owner` names the tree in an error."""
    encoder = _Encoder(owner, device)
    text = json.dumps(encoder.encode(tree, ()), separators=(",", ":"))
    return encoder.tensors | {
        STRUCTURE_KEY: torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)
    }


def decode(tensors: Mapping[str, Tensor], device: torch.device, own: Callable[[], object]) -> Any:  # noqa: ANN401
    """Rebuilds a tree.

    `own` returns the receiver's current tree, and is called only if needed. That tree supplies the
    functions, which cannot be encoded, and shows which tensors from a CPU job belong on the GPU.
    """
    structure = json.loads(bytes(tensors[STRUCTURE_KEY].tolist()))
    return _Decoder(tensors, device).decode(structure, functools.cache(own))
