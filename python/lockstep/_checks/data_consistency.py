"""Checks that the data and its order follow from the job alone, as every trainer assumes.

Before the loop, each trainer summarizes a few samples and the start of the order. `script_record`
compares that summary with another trainer's, or with the checkpoint's.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset

from .. import _native, _random
from .._data.loader import Loader
from .._data.order import Order
from .._nested import leaves

# A summary maps the name of each part of the data to a checksum. A floating-point part adds a
# projection and a magnitude, since two kinds of CPU may round it differently.
DataSummary: TypeAlias = dict[str, list[float]]

_PROBED_SAMPLES = 6
_LOADS_PER_SAMPLE = 3
_MAX_PARTS = 256
_MAX_VALUES = 1 << 16
_RELATIVE_TOLERANCE = 1e-5
# The order has this name in a summary, which checkpoints store.
_ORDER_KEY = "the order"
_ORDER_TIMEOUT_SECONDS = 60
# With fewer positions, random answers could agree by chance.
_MIN_POSITIONS = 16


def subset_fingerprint(dataset: object) -> dict[str, str]:
    """Returns an entry of the job's fingerprint for each Subset, to expose an unseeded split.

    The keys begin with "data: ", by which the C++ code knows that they describe the data.
    """
    entries = {}
    for number, subset in enumerate(_subsets(dataset), 1):
        with contextlib.suppress(TypeError, ValueError):  # Any sequence may serve as indices.
            stride = max(1, len(subset.indices) // _MAX_VALUES)
            indices = torch.as_tensor(subset.indices[::stride]).cpu().long().contiguous()
            first = ", ".join(map(str, indices[:3].tolist()))
            entries[f"data: Subset {number} (seed its split)"] = (
                f"[{first}, ...] with checksum {zlib.crc32(indices.numpy()):08x}"
            )
    return entries


def _subsets(dataset: object, depth: int = 4) -> Iterator[Subset[Any]]:
    """Yields the Subsets, also those within a ConcatDataset or a wrapper that adds a transform."""
    if isinstance(dataset, Subset):
        yield dataset
    for value in getattr(dataset, "__dict__", {}).values() if depth > 0 else ():
        for part in value[:16] if isinstance(value, list | tuple) else [value]:
            if isinstance(part, Dataset):
                yield from _subsets(part, depth - 1)


def probe(
    loader: Loader,
    order: Order | None,
    *,
    global_batch: int,
    epoch_size: int,
    reproducible: bool,
    warn: Callable[[str], None],
) -> DataSummary:
    """Summarizes the data. Call this before the loop, where all trainers have run the same code."""
    summary: DataSummary = {}
    # A program without a worker has no peers to differ from, and usually no checkpoint.
    if reproducible or _native.has_worker() or os.environ.get("LOCKSTEP_RESUME_FROM"):
        summary |= _probe_samples(loader, reproducible, warn)
    if order is not None:
        summary |= _probe_order(order, global_batch, epoch_size, warn)
    return summary


def _probe_samples(loader: Loader, reproducible: bool, warn: Callable[[str], None]) -> DataSummary:
    """Loads a few samples several times with the same seeds, and summarizes what stays the same."""
    indices = [
        (2 * each + 1) * len(loader) // (2 * _PROBED_SAMPLES) for each in range(_PROBED_SAMPLES)
    ]
    try:
        batches = loader.load_repeatedly((indices, list(range(_PROBED_SAMPLES))), _LOADS_PER_SAMPLE)
        first, *others = map(summarize, batches)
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


def summarize(batch: object) -> DataSummary:
    summary: DataSummary = {}
    for path, leaf in itertools.islice(leaves(batch, "batch"), _MAX_PARTS):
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
                array[:: max(1, array.size // _MAX_VALUES)].real.astype(float), posinf=0, neginf=0
            )
            part += [
                float((values * np.cos(np.arange(values.size))).sum()),
                float(abs(values).sum()),
            ]
    return summary


def _probe_order(
    order: Order, global_batch: int, epoch_size: int, warn: Callable[[str], None]
) -> DataSummary:
    """Calls `order` in a forked process, where it cannot use up a sampler or fill a cache."""
    count = min(max(global_batch, _MIN_POSITIONS), epoch_size - 1)

    def ask(first: int, seed: int) -> list[int]:
        _random.seed_all(seed)
        return torch.as_tensor(order(0, torch.arange(first, first + count))).tolist()

    forked: DataLoader[Any] = DataLoader(
        [None],  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=lambda _: (ask(0, 1), ask(0, 1), ask(1, 1), ask(0, 2)),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=_ORDER_TIMEOUT_SECONDS,
        generator=torch.Generator(),
    )
    try:
        answer, again, shifted, reseeded = next(iter(forked))
    except Exception:
        # The loop may have to set the order up first. A real fault will show there.
        return {}
    remedy = (
        "Compute it from its arguments, as in torch.randperm(n, "
        "generator=torch.Generator().manual_seed(epoch))[positions]"
    )
    if again != answer:
        warn(
            "the order gives other indices each time that it is asked for the same positions, so "
            f"samples will be repeated and missed. {remedy}"
        )
        return {}
    # Draws for the call as a whole, as from multinomial(), would not move with the positions.
    if reseeded != answer and shifted[:-1] == answer[1:] and len(set(answer)) > 2:
        warn(
            "the order draws a whole epoch from the global generators, which are seeded anew for "
            f"each step, so samples will be repeated and missed. {remedy}"
        )
    return {_ORDER_KEY: [zlib.crc32(repr(answer).encode())]}


def without_order(summary: DataSummary) -> DataSummary:
    """Leaves out the part that depends on the batch size."""
    return {name: part for name, part in summary.items() if name != _ORDER_KEY}


def describe_difference(own: DataSummary, other: Mapping[str, list[float]]) -> str | None:
    """Compares the parts that both summaries have, and returns None if they agree."""
    differing = [name for name in own if name in other and not _agree(own[name], other[name])]
    if not differing:
        return None
    if differing == [_ORDER_KEY]:
        return "the order gives other indices for the same positions"
    return f"the same indices and seeds give other values in {', '.join(differing[:3])}"


def _agree(one: list[float], other: list[float]) -> bool:
    """Returns whether the checksums match, or floating-point parts differ only by rounding."""
    if one[0] == other[0] or len(one) == 1:
        return one[0] == other[0]
    return all(
        abs(a - b) <= _RELATIVE_TOLERANCE * one[-1] for a, b in zip(one[1:], other[1:], strict=True)
    )
