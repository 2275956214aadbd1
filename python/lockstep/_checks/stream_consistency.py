"""Checks that a stream repeats itself, as a lane that moves to another trainer relies on."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from torch.utils.data import Dataset

from .. import _native, _random
from .._data.loader_workers import load_in_workers
from .._streams.checksum import checksum
from .._streams.lanes import Lanes
from .._streams.loader import StreamLoader
from .._streams.shards import BLOCK, ShardError, in_groups
from .data_consistency import DataSummary, summarize

_PROBED_SAMPLES = 16
_MAX_PROBED_SHARDS = 4
# The stream has this name in a summary, which checkpoints store.
_STREAM_KEY = "the stream's first samples"


class _Result(NamedTuple):
    checksums: list[int]
    repeats: bool
    """The second reader's checksums are the same."""
    is_equal: bool
    """The parts that a checksum leaves out are the same too."""


class _Comparison(Dataset[_Result]):
    """Reads the start of a shard twice at once, as two lanes would, one of them after a move."""

    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes

    def __getitem__(self, shard: int) -> _Result:
        checksums, repeats, is_equal = [], True, True
        # The loop may have to set the data up first. A real fault will show there.
        with contextlib.suppress(ShardError), _random.preserve_all(self._lanes.device):
            for start in (0, BLOCK) if self._lanes.shards.can_seek else (0,):
                stayed = itertools.islice(self._read(shard, 0), start, None)
                pairs = itertools.zip_longest(stayed, self._read(shard, start))
                for one, other in itertools.islice(pairs, _PROBED_SAMPLES):
                    checksums.append(checksum(one))
                    repeats &= checksum(other) == checksums[-1]
                    is_equal &= summarize(one) == summarize(other)
        return _Result(checksums, repeats, is_equal)

    def _read(self, shard: int, start: int) -> Iterator[object]:
        samples = self._lanes.shards.read(shard, 0, start, self._lanes.device)
        return (sample for ((_, sample),) in in_groups(samples, 1))


def _compare(loader: StreamLoader, shard: int) -> _Result:
    comparison = _Comparison(loader.lanes)
    if not loader.worker_count:
        return comparison[shard]
    results: Iterable[_Result] = load_in_workers(
        comparison,
        [shard],
        loader.options,
        user_dataset=loader.dataset,
        workers=range(1),
        pin_memory=False,
    )
    return next(iter(results))


def probe(loader: StreamLoader, *, reproducible: bool, warn: Callable[[str], None]) -> DataSummary:
    """Refuses a stream that does not repeat itself, and otherwise summarizes its start."""
    shards = loader.lanes.shards
    remedy = "Draw from the global generators, or seed your own from torch.initial_seed()"
    checksums: list[int] = []
    is_equal = True
    for shard in range(min(len(shards.names), _MAX_PROBED_SHARDS)):
        result = _compare(loader, shard)
        if not result.repeats:
            seeking = " With `start`, it must begin at that sample." if shards.can_seek else ""
            _native.refuse(
                f"the stream cannot be resumed: {shards.describe(shard)} gives other samples when "
                f"it is read again. Each read must begin anew.{seeking} {remedy}"
            )
        checksums += result.checksums
        is_equal &= result.is_equal
        if len(checksums) >= _PROBED_SAMPLES // 2:
            break
    if not is_equal and len(set(checksums)) == 1:
        warn(
            "the stream's samples differ between two reads with the same seeds. If their order "
            f"does, samples will be repeated and missed. {remedy}"
        )
    elif not is_equal and reproducible:
        warn(
            "this job cannot be reproducible: the stream's samples differ between two reads with "
            f"the same seeds. {remedy} for every sample"
        )
    return {_STREAM_KEY: [checksum(checksums)]} if checksums else {}
