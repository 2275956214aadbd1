"""Loads the batches that the engine plans, in DataLoader's worker processes."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator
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

from .. import _native, _random
from .device_feed import DeviceFeed
from .loader_workers import WorkerOptions, load_in_workers, refuse_if_cuda_in_fork, worker_count


class _Indexable(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> object: ...


MapStyleDataset: TypeAlias = Dataset[Any] | _Indexable
Collate: TypeAlias = Callable[[Any], object]


def _explain_cuda_in_fork(batches: Iterator[tuple[Any, int]]) -> Iterator[tuple[Any, int]]:
    try:
        yield from batches
    except RuntimeError as error:
        refuse_if_cuda_in_fork(str(error))
        raise


@dataclasses.dataclass
class _BatchDataset(Dataset[tuple[object, int]]):
    """The data set that DataLoader sees. It maps a batch's picks to the batch and its size."""

    dataset: Any
    collate: Collate
    reproducible: bool
    # This device is seeded too. It is None if workers do the loading, as they cannot use a GPU.
    device: torch.device | None

    def __getitem__(self, picks: _native.Picks) -> tuple[object, int]:
        dataset, (indices, seeds) = self.dataset, picks
        # A Subset always has __getitems__, which says nothing about the data set within it.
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
        if self.reproducible and (info := get_worker_info()) is not None:
            object.__setattr__(info, "seed", seed >> 1)


class _PlanSampler:
    """The sampler that DataLoader sees. Its plan can be replaced while the workers live on."""

    picks: Iterator[_native.Picks]

    def __iter__(self) -> Iterator[_native.Picks]:
        return self.picks


class Loader:
    """Implements `_native.Source` for one data set. The engine calls it from one thread at a time.

    The loader owns its workers. They last from one plan to the next, so a regroup starts none.
    """

    def __init__(
        self,
        dataset: object,
        collate: Collate | None,
        options: WorkerOptions,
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
                f"a {type(dataset).__name__} cannot be resumed on another trainer, like any bare "
                "IterableDataset or generator; give a data set with __len__ and __getitem__, a "
                "Hugging Face IterableDataset, a WebDataset, or a stream with a list `shards` and "
                "a method read_shard(shard)"
            )
        count = worker_count(dataset, options)
        self._batches = _BatchDataset(
            dataset, collate or default_collate, options.reproducible, None if count else device
        )
        self._options = options
        self._worker_count = count
        self._device = device
        self._size = len(self._batches.dataset)
        self._sampler = _PlanSampler()
        self._data_loader: DataLoader[Any] | None = None

    def __len__(self) -> int:
        return self._size

    def restart(self) -> None:
        """Drops the workers, so that the next plan's workers get a fresh copy of the data set."""
        self._data_loader = None

    def open(self, plan: Callable[[], _native.Picks | None]) -> DeviceFeed[int]:
        if (size := len(self._batches.dataset)) != self._size:
            _native.refuse(
                f"the data set's length has changed from {self._size} to {size}; "
                "keep it, and pick samples with `order`"
            )
        return DeviceFeed(
            self._load(iter(plan, None)), self._device, loads_ahead=self._worker_count > 0
        )

    def load_repeatedly(self, picks: _native.Picks, times: int) -> list[object]:
        """Loads one batch several times, without disturbing this loader's plan or workers.

        If the loader uses workers, new ones take turns, and at least one of them loads twice.
        """
        other = copy.copy(self)
        other._worker_count = min(self._worker_count, times - 1)
        other._sampler, other._data_loader = _PlanSampler(), None
        return [batch for batch, _ in other._load(itertools.repeat(picks, times))]

    def _load(self, plan: Iterator[_native.Picks]) -> Iterator[tuple[Any, int]]:
        if not self._worker_count:
            return map(self._batches.__getitem__, plan)
        if self._data_loader is None:
            if (first := next(plan, None)) is None:
                return iter(())
            plan = itertools.chain([first], plan)
            # No other trainer or epoch has this sample's seed, so none has these workers' seeds.
            _, (seed, *_) = first
            self._data_loader = load_in_workers(
                self._batches,
                self._sampler,
                self._options,
                user_dataset=self._batches.dataset,
                workers=range(self._worker_count),
                pin_memory=self._device.type == "cuda",
                seed=seed,
            )
        self._sampler.picks = plan
        return _explain_cuda_in_fork(iter(self._data_loader))
