"""Loads the batches that the engine plans, in DataLoader's worker processes."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import multiprocessing
import os
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    default_collate,
    get_worker_info,
)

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


@dataclasses.dataclass(frozen=True)
class Workers:
    """What a Run says of the processes that load for it."""

    count: int | None
    initialize: Callable[[int], object] | None
    reproducible: bool
    users_sockets: set[str]


@dataclasses.dataclass
class _Batches(Dataset[tuple[object, int]]):
    """What DataLoader takes for a data set. Its "indices" are the picks for a whole batch."""

    dataset: Any
    collate: Collate
    workers: Workers
    # The trainer's, unless other processes do the loading.
    device: torch.device | None

    def __getitem__(self, picks: _native.Picks) -> tuple[object, int]:
        dataset, (indices, seeds) = self.dataset, picks
        # A Subset takes whole batches only to pass them on.
        while type(dataset) is Subset:
            indices = [dataset.indices[index] for index in indices]
            dataset = dataset.dataset
        if callable(get_all := getattr(dataset, "__getitems__", None)):
            self._seed(seeds[0])
            return self.collate(get_all(indices)), len(indices)
        samples = []
        for index, seed in zip(indices, seeds, strict=True):
            self._seed(seed)
            samples.append(dataset[index])
        return self.collate(samples), len(indices)

    def _seed(self, seed: int) -> None:
        _random.seed_all(seed, self.device)
        # A worker's own seed would tie the sample to whoever loads it.
        if self.workers.reproducible and (info := get_worker_info()) is not None:
            object.__setattr__(info, "seed", seed >> 1)

    def start_worker(self, number: int) -> None:
        """Peers learn of a trainer's end when its connections close, so no fork may keep them."""
        _native.die_with_parent()
        with Path(os.devnull).open("rb") as nothing:
            for descriptor, identity in open_sockets().items():
                if identity not in self.workers.users_sockets:
                    os.dup2(nothing.fileno(), descriptor)
        # The user's code expects its own data set there.
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        if self.workers.initialize is not None:
            self.workers.initialize(number)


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
        workers: Workers,
        device: torch.device,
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
        count = workers.count
        if count is not None and count < 0:
            _native.refuse(f"num_workers is {count}, but must be 0 or more")
        if count is None:
            count = 0 if _is_on_gpu(dataset) else min(2, len(os.sched_getaffinity(0)))
        self._batches = _Batches(
            dataset, collate or default_collate, workers, None if count else device
        )
        self._workers = count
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
        return Feed(self._load(iter(plan, None)), self._device, loads_ahead=self._workers > 0)

    def load_aside(self, picks: _native.Picks, times: int) -> list[object]:
        """Loads one batch several times. Any workers are new ones, which take turns."""
        aside = copy.copy(self)
        aside._workers, aside._plan, aside._loader = min(self._workers, times - 1), _Plan(), None
        return [batch for batch, _ in aside._load(itertools.repeat(picks, times))]

    def _load(self, plan: Iterator[_native.Picks]) -> Iterator[tuple[Any, int]]:
        if not self._workers:
            return map(self._batches.__getitem__, plan)
        if self._loader is None:
            if (first := next(plan, None)) is None:
                return iter(())
            plan = itertools.chain([first], plan)
            # No other trainer or epoch has this sample's seed, so none has these workers' seeds.
            _, (seed, *_) = first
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
                generator=torch.Generator().manual_seed(seed),
                persistent_workers=True,
            )
        self._plan.picks = plan
        return _explaining_forks(iter(self._loader))
