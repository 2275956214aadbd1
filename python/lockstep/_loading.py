"""Loads the batches that the engine plans, in DataLoader's worker processes."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import multiprocessing
import os
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, default_collate

from . import _native, _random
from ._feeding import Feed

# CUDA and PyTorch say these when a forked process touches its parent's GPU.
_CUDA_IN_FORK = ("CUDA in forked subprocess", "CUDA error: initialization error")
_NEEDS_NO_WORKERS = (
    "the data set uses the GPU, which the forked processes that load it cannot; pass num_workers=0"
)


class Samples(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> object: ...


MapStyle: TypeAlias = Dataset[Any] | Samples
Collate: TypeAlias = Callable[[Any], object]
Order: TypeAlias = Callable[[int, torch.Tensor], torch.Tensor | Sequence[int] | Any]


def order_for_engine(order: Order) -> Callable[[int, int, int, int], list[int]]:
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


def _is_on_gpu(data: object, depth: int = 4) -> bool:
    """Looks where data sets keep tensors: in attributes, and at the start of containers."""
    if isinstance(data, torch.Tensor):
        return not data.is_cpu
    if depth == 0 or isinstance(data, type | types.ModuleType):
        return False
    parts: Iterable[object] = getattr(data, "__dict__", {}).values()
    if isinstance(data, dict | list | tuple):
        parts = itertools.islice(data.values() if isinstance(data, dict) else data, 16)
    return any(_is_on_gpu(part, depth - 1) for part in parts)


def _explaining_forks(batches: Iterator[tuple[Any, int]]) -> Iterator[tuple[Any, int]]:
    try:
        yield from batches
    except RuntimeError as error:
        if any(sign in str(error) for sign in _CUDA_IN_FORK):
            _native.refuse(_NEEDS_NO_WORKERS)
        raise


def open_sockets() -> dict[int, str]:
    """This process's TCP sockets: what identifies each, by its descriptor."""
    found = {}
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.getxattr(entry, "system.sockprotoname").startswith(b"TCP"):
                found[int(entry.name)] = str(entry.readlink())
    return found


@dataclasses.dataclass
class _Batches(Dataset[tuple[object, int]]):
    """What DataLoader takes for a data set. Its "indices" are the picks for a whole batch."""

    dataset: Any
    collate: Collate
    users_sockets: set[str]
    # The trainer's, unless other processes do the loading.
    device: torch.device | None

    def __getitem__(self, picks: _native.Picks) -> tuple[object, int]:
        dataset, (indices, seeds) = self.dataset, picks
        # A Subset takes whole batches only to pass them on.
        while type(dataset) is Subset:
            indices = [dataset.indices[index] for index in indices]
            dataset = dataset.dataset
        if callable(get_all := getattr(dataset, "__getitems__", None)):
            _random.seed_all(seeds[0], self.device)
            return self.collate(get_all(indices)), len(indices)
        samples = []
        for index, seed in zip(indices, seeds, strict=True):
            _random.seed_all(seed, self.device)
            samples.append(dataset[index])
        return self.collate(samples), len(indices)

    def start_worker(self, _: int) -> None:
        """Peers learn of a trainer's end when its connections close, so no fork may keep them."""
        _native.die_with_parent()
        with Path(os.devnull).open("rb") as nothing:
            for descriptor, identity in open_sockets().items():
                if identity not in self.users_sockets:
                    os.dup2(nothing.fileno(), descriptor)


class _Plan:
    """What DataLoader takes for a sampler."""

    picks: Iterator[_native.Picks]

    def __iter__(self) -> Iterator[_native.Picks]:
        return self.picks


def _as_it_is(batch: object) -> object:
    return batch


class Loader:
    """The engine's Source. Its workers last from one plan to the next, so a regroup starts none."""

    def __init__(
        self,
        dataset: MapStyle,
        collate: Collate | None,
        workers: int | None,
        device: torch.device,
        users_sockets: set[str],
    ) -> None:
        if isinstance(dataset, DataLoader):
            _native.refuse(
                "a DataLoader would deal out the samples in the job's place; give its dataset"
            )
        if isinstance(dataset, IterableDataset) or not (
            hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        ):
            _native.refuse(
                f"a {type(dataset).__name__} cannot be dealt out anew, like any IterableDataset; "
                "give a data set with __len__ and __getitem__"
            )
        if workers is not None and workers < 0:
            _native.refuse(f"num_workers is {workers}, but must be 0 or more")
        if workers is None:
            workers = 0 if _is_on_gpu(dataset) else min(2, len(os.sched_getaffinity(0)))
        self._batches = _Batches(
            dataset, collate or default_collate, users_sockets, None if workers else device
        )
        self._workers = workers
        self._device = device
        self._size = len(self._batches.dataset)
        self._plan = _Plan()
        self._loader: DataLoader[Any] | None = None

    def __len__(self) -> int:
        return self._size

    def restart(self) -> None:
        """Lets the next plan see the data set as it is by then, which a worker's copy would not."""
        self._loader = None

    def open(self, plan: Callable[[], _native.Picks | None]) -> Feed:
        if (size := len(self._batches.dataset)) != self._size:
            _native.refuse(
                f"the data set's length has changed from {self._size} to {size}; "
                "keep it, and pick samples with `order`"
            )
        self._plan.picks = iter(plan, None)
        batches = (
            self._in_workers() if self._workers else map(self._batches.__getitem__, self._plan)
        )
        return Feed(batches, self._device, loads_ahead=self._workers > 0)

    def _in_workers(self) -> Iterator[tuple[Any, int]]:
        if self._loader is None:
            self._loader = DataLoader(
                self._batches,
                batch_size=None,
                sampler=self._plan,
                num_workers=self._workers,
                collate_fn=_as_it_is,
                pin_memory=self._device.type == "cuda",
                worker_init_fn=self._batches.start_worker,
                # Any other way runs the script again, which few are written for.
                multiprocessing_context=multiprocessing.get_start_method(allow_none=True) or "fork",
                generator=torch.Generator(),
                persistent_workers=True,
            )
        return _explaining_forks(iter(self._loader))
