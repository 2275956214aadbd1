"""Takes Trainer's DataLoader apart, since the job deals out the samples in its place."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from .. import _native, _random
from ._arguments import BatchSizes


def counting(collate: Callable[[Any], object]) -> Callable[[Any], tuple[object, int]]:
    """Makes `collate` give the number of samples too, which a packed batch does not show."""
    return functools.partial(_collate_and_count, collate)


def _collate_and_count(collate: Callable[[Any], object], samples: list[Any]) -> tuple[object, int]:
    return collate(samples), len(samples)


def batch_sampler_of(loader: DataLoader[Any]) -> BatchSampler | None:
    """Returns the loader's batch sampler, if its batches are equal runs of an order of indices."""
    sampler = getattr(loader, "batch_sampler", None)
    is_plain = type(sampler) is BatchSampler and not isinstance(loader.dataset, IterableDataset)
    return sampler if is_plain else None


class SamplerOrder:
    """The `order` of a Run that gives the batches of Trainer's own sampler."""

    def __init__(self, batches: BatchSampler, sizes: BatchSizes, seed: int) -> None:
        self._sampler: Any = batches.sampler
        self._sizes, self._seed = sizes, seed
        self._epoch, self._indices = 0, self._draw(0)
        if not torch.equal(self._indices, self._draw(0)):
            _native.refuse(
                f"the {type(self._sampler).__name__} gives another order each time, so a trainer "
                "that joins would differ; let it draw from the global generators, or from a seed "
                "and the epoch that its set_epoch() gets"
            )
        count = len(self._indices)
        self.epoch_size = count - count % sizes.micro_batch if batches.drop_last else count

    def _draw(self, epoch: int) -> torch.Tensor:
        _random.seed_all(self._seed + epoch)
        if isinstance(generator := getattr(self._sampler, "generator", None), torch.Generator):
            generator.manual_seed(self._seed + epoch)
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)
        return torch.tensor(list(self._sampler), dtype=torch.int64)

    def __call__(self, epoch: int, positions: torch.Tensor) -> torch.Tensor:
        if epoch != self._epoch:
            self._epoch, self._indices = epoch, self._draw(epoch)
        indices = self._indices[positions]
        if len(indices) < self._sizes.global_batch:
            return indices
        # A Run deals a step's positions out like cards. Trainer's micro-batch is a run of
        # neighbours, which group_by_length has chosen for their similar lengths.
        return indices.view(-1, self._sizes.micro_batch).T.flatten()


def run_options(loader: DataLoader[Any], sizes: BatchSizes, seed: int) -> dict[str, Any]:
    """Returns the arguments with which a Run loads what `loader` would."""
    if not isinstance(loader, DataLoader):
        _native.refuse(
            f"get_train_dataloader() gave a {type(loader).__name__}, from which the job cannot "
            "take a data set; give a DataLoader"
        )
    options = {
        "dataset": loader.dataset,
        "collate_fn": counting(loader.collate_fn),
        "num_workers": loader.num_workers,
        "worker_init_fn": loader.worker_init_fn,
        "global_batch": sizes.global_batch,
        "micro_batch": sizes.micro_batch,
    }
    batches = loader.batch_sampler
    if type(batches) is not BatchSampler or batches.batch_size != sizes.micro_batch:
        _native.refuse(
            "the training data must come in batches of per_device_train_batch_size, which rules "
            "out a batch_sampler and train_sampling_strategy='batch_rebalance'; use a sampler, "
            "or 'group_by_length'"
        )
    if isinstance(loader.dataset, IterableDataset):
        return options | {"shuffle": False, "drop_last": batches.drop_last}
    order = SamplerOrder(batches, sizes, seed)
    return options | {"order": order, "epoch_size": order.epoch_size}
