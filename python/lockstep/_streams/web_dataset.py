"""Splits a WebDataset into one pipeline for each shard.

A WebDataset is a list of stages, the first of which yields the shards' URLs. Here that stage yields
one URL, the stages that deal out or shuffle URLs are left out, and the shuffle buffers get seeds.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import random
import sys
import tarfile
import types
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn, Self, TypeAlias

import webdataset
from webdataset import compat, filters, shardlists, tariterators

from .. import _native
from .shards import Shards, seed_for

_Stage: TypeAlias = Any

# The job deals out the shards, and a single shard may well be empty.
_LEFT_OUT = (
    shardlists.split_by_node,
    shardlists.single_node_only,
    shardlists.split_by_worker,
    shardlists.non_empty,
    compat.check_empty,
)


class WebDatasetShards(Shards):
    """Adapts a `webdataset.DataPipeline`, such as a `WebDataset`, which it leaves as it is."""

    kind = "a WebDataset"

    def __init__(self, pipeline: Any) -> None:  # noqa: ANN401
        source, *stages = self._flatten(pipeline)
        self.names = self._list_urls(source)
        self._stages: list[_Stage] = []
        # A stage of the user's may open the shards. The stages after it are taken to get samples.
        gets_urls, is_batched = True, False
        for stage in stages:
            function = _function(stage)
            if function is itertools.islice:
                _refuse("slice()", "it would cut each shard, so list fewer shards instead")
            if isinstance(stage, filters.Cached | filters.LMDBCached):
                _refuse("mcached() or lmdb_cached()", "use cache_dir, which caches each shard")
            if function in (filters._batched, filters._unbatched, filters._unlisted):
                is_batched = function is filters._batched
            if function is shardlists.resampled_:
                self.rounds, self.shuffles = None, True
            elif gets_urls and (shuffle := _shuffle_arguments(stage)) is not None:
                self.shuffles |= bool(shuffle["bufsize"])
            elif function not in _LEFT_OUT:
                self._stages.append(stage)
                gets_urls = False
        if is_batched:
            _refuse("batched()", "remove it, as the Run makes the micro-batches with collate_fn")

    def _flatten(self, pipeline: Any) -> list[_Stage]:  # noqa: ANN401
        if type(pipeline).__iter__ is not webdataset.DataPipeline.__iter__:
            _refuse("a subclass's own __iter__", "use compose(), or give the class a read_shard()")
        if pipeline.repetitions != 1 and pipeline.nsamples > 0:
            _refuse(
                "with_epoch() or repeat(nbatches)",
                "remove it, and give the job's length as run.steps(loss, max_steps=...)",
            )
        is_endless = self.rounds is None or pipeline.repetitions == sys.maxsize
        self.rounds = None if is_endless else self.rounds * pipeline.repetitions
        first, *rest = pipeline.pipeline
        return [
            *(self._flatten(first) if isinstance(first, webdataset.DataPipeline) else [first]),
            *rest,
        ]

    def _list_urls(self, source: _Stage) -> list[str]:
        if isinstance(source, shardlists.SimpleShardList):
            self.shuffles = source.seed is not None
        elif isinstance(source, shardlists.ResampledShards) and source.nshards == sys.maxsize:
            self.rounds, self.shuffles = None, True
        else:
            _refuse(
                f"a {type(source).__name__} for its source",
                "give it a list or a pattern of URLs, and give the Run no WebLoader or mix",
            )
        return list(source.urls)

    def open(self, shard: int, seed: int, start: int) -> Iterable[object]:
        stages = [
            _for_one_pass(stage, seed_for(seed, "stage", n)) for n, stage in enumerate(self._stages)
        ]
        samples = iter(
            webdataset.DataPipeline(shardlists.SimpleShardList([self.names[shard]]), *stages)
        )
        with _strict_tar_files():  # The shard is opened for its first sample.
            first = list(itertools.islice(samples, 1))
        return itertools.chain(first, samples)


def _refuse(what: str, advice: str) -> NoReturn:
    _native.refuse(f"a WebDataset with {what} cannot be read in lanes: {advice}")


def _function(stage: _Stage) -> object:
    return stage.f if isinstance(stage, filters.FilterFunction | filters.RestCurried) else stage


def _shuffle_arguments(stage: _Stage) -> dict[str, Any] | None:
    """Returns None if the stage is no shuffle."""
    defaults = {"bufsize": 1000, "initial": 100, "seed": None}
    if isinstance(stage, filters.detshuffle):
        return {name: getattr(stage, name) for name in defaults}
    if _function(stage) is not filters._shuffle:
        return None
    names = ("bufsize", "initial", "rng", "seed")
    return defaults | dict(zip(names, stage.args, strict=False), **stage.kw)


def _for_one_pass(stage: _Stage, seed: int) -> _Stage:
    if (shuffle := _shuffle_arguments(stage)) is not None:
        generator = random.Random(seed_for(seed, str(shuffle["seed"])))
        return filters.shuffle(shuffle["bufsize"], shuffle["initial"], generator)
    # A stage of this class may count its passes.
    return copy.copy(stage) if isinstance(stage, webdataset.utils.PipelineStage) else stage


class _StrictTarInfo(tarfile.TarInfo):
    """Reports a missing or damaged header, which `tarfile` takes for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(f"the tar file is cut short or damaged ({error})") from error


@contextlib.contextmanager
def _strict_tar_files() -> Iterator[None]:
    """Has WebDataset open its archives with `_StrictTarInfo`, for which it has no option."""
    strict = functools.partial(tarfile.open, tarinfo=_StrictTarInfo)
    tariterators.tarfile = types.SimpleNamespace(open=strict)
    try:
        yield
    finally:
        tariterators.tarfile = tarfile
