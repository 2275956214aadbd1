"""Checks that the data and its order follow from the job alone, as every trainer assumes."""

from __future__ import annotations

import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset

from . import _loading, _native, _random
from ._leaves import leaves

# For each part of the data, by name, it has a checksum. Floating-point parts add a projection and
# a magnitude, since two kinds of CPU may round them differently.
Fingerprint: TypeAlias = dict[str, list[float]]

_SAMPLES = 6
_LOADS = 3
_PARTS = 256
_VALUES = 1 << 16
_ROUNDING = 1e-5
_ORDER = "the order"
_ORDER_SECONDS = 60
# With fewer positions, random answers could agree by chance.
_LEAST_POSITIONS = 16


def describe_subsets(dataset: object) -> dict[str, str]:
    """Gives facts for the job's definition. The engine knows their prefix."""
    facts = {}
    for number, subset in enumerate(_subsets(dataset), 1):
        with contextlib.suppress(TypeError, ValueError):  # Any sequence may serve as indices.
            stride = max(1, len(subset.indices) // _VALUES)
            indices = torch.as_tensor(subset.indices[::stride]).cpu().long().contiguous()
            first = ", ".join(map(str, indices[:3].tolist()))
            facts[f"data: Subset {number} (seed its split)"] = (
                f"[{first}, ...] with checksum {zlib.crc32(indices.numpy()):08x}"
            )
    return facts


def _subsets(dataset: object, depth: int = 4) -> Iterator[Subset[Any]]:
    """Also looks into wrappers, such as one that adds a transform, and into a ConcatDataset."""
    if isinstance(dataset, Subset):
        yield dataset
    for value in getattr(dataset, "__dict__", {}).values() if depth > 0 else ():
        for part in value[:16] if isinstance(value, list | tuple) else [value]:
            if isinstance(part, Dataset):
                yield from _subsets(part, depth - 1)


def probe(
    loader: _loading.Loader,
    order: _loading.Order | None,
    *,
    global_batch: int,
    epoch_size: int,
    reproducible: bool,
    warn: Callable[[str], None],
) -> Fingerprint:
    """Call it before the loop, where all trainers have run the same code."""
    found: Fingerprint = {}
    # A program without a worker has neither peers nor a checkpoint to differ from.
    if reproducible or _native.has_worker():
        found |= _probe_samples(loader, reproducible, warn)
    if order is not None:
        found |= _probe_order(order, global_batch, epoch_size, warn)
    return found


def _probe_samples(
    loader: _loading.Loader, reproducible: bool, warn: Callable[[str], None]
) -> Fingerprint:
    """Loads a few samples several times with the same seeds, and sums up what stays the same."""
    indices = [(2 * each + 1) * len(loader) // (2 * _SAMPLES) for each in range(_SAMPLES)]
    try:
        batches = loader.load_aside((indices, list(range(_SAMPLES))), _LOADS)
        first, *others = map(_summarize, batches)
    except _native.Error:
        raise
    except Exception:
        # The loop may have to set the data up first. A real fault will show there.
        return {}
    varying = [name for name in first if any(first[name] != each.get(name) for each in others)]
    if varying and reproducible:
        warn(
            f"this job cannot be reproducible: {varying[0]} differs between two loads of the same "
            "samples with the same seeds. Draw from the global generators, or seed your own from "
            "torch.initial_seed() in every __getitem__"
        )
    # Where anything varies, the other values may have agreed by chance. Labels are still compared.
    return {name: part for name, part in first.items() if not varying or _is_label(name, varying)}


def _is_label(name: str, varying: Sequence[str]) -> bool:
    return name not in varying and name.endswith("(int64)")


def _summarize(batch: object) -> Fingerprint:
    summary: Fingerprint = {}
    for path, leaf in itertools.islice(leaves(batch, "batch"), _PARTS):
        if isinstance(leaf, str | bytes):
            summary[path] = [zlib.crc32(ascii(leaf).encode())]
            continue
        if isinstance(leaf, torch.Tensor):
            if leaf.layout != torch.strided or leaf.is_nested or leaf.is_meta:
                continue
            leaf = (leaf.float() if leaf.is_floating_point() else leaf).numpy(force=True)
        elif not (isinstance(leaf, int | float) or hasattr(leaf, "__array_interface__")):
            continue
        array = np.ascontiguousarray(leaf).reshape(-1)
        if array.dtype.kind not in "biufc":
            continue
        part = summary[f"{path} ({array.dtype})"] = [zlib.crc32(array)]
        if array.dtype.kind in "fc":
            values = np.nan_to_num(
                array[:: max(1, array.size // _VALUES)].real.astype(float), posinf=0, neginf=0
            )
            part += [
                float((values * np.cos(np.arange(values.size))).sum()),
                float(abs(values).sum()),
            ]
    return summary


def _probe_order(
    order: _loading.Order, global_batch: int, epoch_size: int, warn: Callable[[str], None]
) -> Fingerprint:
    """Asks the order in a forked process, where it cannot use up a sampler or fill a cache."""
    count = min(max(global_batch, _LEAST_POSITIONS), epoch_size - 1)

    def ask(first: int, seed: int) -> list[int]:
        _random.seed_all(seed)
        return torch.as_tensor(order(0, torch.arange(first, first + count))).tolist()

    asking: DataLoader[Any] = DataLoader(
        [None],  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=lambda _: (ask(0, 1), ask(0, 1), ask(1, 1), ask(0, 2)),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=_ORDER_SECONDS,
        generator=torch.Generator(),
    )
    try:
        answer, again, shifted, reseeded = next(iter(asking))
    except Exception:
        # The loop may have to set the order up first. A real fault will show there.
        return {}
    way_out = (
        "Compute it from its arguments, as in torch.randperm(n, "
        "generator=torch.Generator().manual_seed(epoch))[positions]"
    )
    if again != answer:
        warn(
            "the order gives other indices each time that it is asked for the same positions, so "
            f"samples will be repeated and missed. {way_out}"
        )
        return {}
    # Draws for the call as a whole, as from multinomial(), would not move with the positions.
    if reseeded != answer and shifted[:-1] == answer[1:] and len(set(answer)) > 2:
        warn(
            "the order draws a whole epoch from the global generators, which are seeded anew for "
            f"each step, so samples will be repeated and missed. {way_out}"
        )
    return {_ORDER: [zlib.crc32(repr(answer).encode())]}


def describe_difference(own: Fingerprint, other: Mapping[str, list[float]]) -> str | None:
    """Compares the parts that both have."""
    differing = [name for name in own if name in other and not _agree(own[name], other[name])]
    if not differing:
        return None
    if differing == [_ORDER]:
        return "the order gives other indices for the same positions"
    return f"the same indices and seeds give other values in {', '.join(differing[:3])}"


def _agree(one: list[float], other: list[float]) -> bool:
    if one[0] == other[0] or len(one) == 1:
        return one[0] == other[0]
    return all(abs(a - b) <= _ROUNDING * one[-1] for a, b in zip(one[1:], other[1:], strict=True))
