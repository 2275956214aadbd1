"""Splits the pipeline of a `datasets.IterableDataset` into one pipeline for each shard.

Such a data set holds a tree of "example iterables", here called nodes, with the files at its
leaves. The library's own `shard()` is not enough: it changes which samples `take` and `skip`
choose, gives every shard the same shuffle, and keeps the order of a shuffle without a seed.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn, TypeAlias

import datasets
import numpy as np
from datasets import iterable_dataset as library
from datasets.utils.sharding import _split_gen_kwargs

from .. import _native, _random
from .shards import Shards, name_of

_Node: TypeAlias = Any

_SOURCES = {"ExamplesIterable", "ArrowExamplesIterable"}
# These nodes give the same samples whether they get the shards together or one at a time, except
# that a batch ends with its shard.
_TRANSFORMS = {
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
    "FormattedExamplesIterable",
    "MappedExamplesIterable",
    "FilteredExamplesIterable",
}
_INTERLEAVES = {
    "CyclingMultiSourcesExamplesIterable",
    "RandomlyCyclingMultiSourcesExamplesIterable",
}
_UNSPLITTABLE = {
    "TakeExamplesIterable",
    "SkipExamplesIterable",
    "HorizontallyConcatenatedMultiSourcesExamplesIterable",
}
_SHUFFLE = "BufferShuffledExamplesIterable"
# A shuffle has this node below it, to fill its buffer from several shards at once.
_MIXED_SHARDS = "InterleavedShardsExamplesIterable"
_BATCHING_FUNCTIONS = {"_batch_fn", "_batch_arrow_table"}
_WITHOUT_REPLACEMENT = "all_exhausted_without_replacement"


class _Shard(NamedTuple):
    name: str
    node: _Node


class _Split(NamedTuple):
    shards: list[_Shard]
    rounds: int | None = 1


class _Reseeded(NamedTuple):
    """Stands for a node's generator, which is made anew for each shard and epoch."""

    user_seed: int


class HuggingFaceShards(Shards):
    """Adapts a `datasets.IterableDataset`, which it leaves as it is."""

    kind = "a Hugging Face IterableDataset"

    def __init__(self, dataset: Any) -> None:  # noqa: ANN401
        if type(dataset).__iter__ is not datasets.IterableDataset.__iter__:
            _refuse("a subclass's own __iter__", "use map(), or give the class a read_shard()")
        if dataset._distributed is not None and dataset._distributed.world_size > 1:
            _refuse("split_dataset_by_node()", "remove it, as the job deals out the shards")
        if dataset._starting_state_dict:
            _refuse("load_state_dict()", "remove it, as the job's checkpoints have the position")
        root = dataset._ex_iterable
        if getattr(getattr(root, "function", None), "__name__", None) in _BATCHING_FUNCTIONS:
            _refuse("batch() at its end", "remove it, as the Run makes the micro-batches")
        self._dataset = dataset
        self._seeds: list[int] = []
        self._shards, self.rounds = self._split(root, sort=False)
        self.names = [shard.name for shard in self._shards]
        self.seeds = sorted(set(self._seeds))

    def open(self, shard: int, seed: int, start: int) -> Iterable[object]:
        whole = self._dataset
        samples: Iterable[object] = datasets.IterableDataset(
            _instantiate(self._shards[shard].node, np.random.default_rng(seed)),
            info=whole.info,
            split=whole.split,
            formatting=whole._formatting,
            token_per_repo_id=whole._token_per_repo_id,
        )
        return samples

    def _split(self, node: _Node, *, sort: bool) -> _Split:
        """`sort` says that a shuffle without a seed has left the shards in an accidental order."""
        kind = _kind(node)
        if kind in _SOURCES:
            sources = _split_gen_kwargs(node.kwargs, node.num_shards)
            shards = [_Shard(_name(each), _changed(node, kwargs=each)) for each in sources]
            return _Split(_sorted(shards) if sort else shards)
        if kind in _TRANSFORMS:
            below = self._split(node.ex_iterable, sort=sort)
            if getattr(node, "with_indices", False) and (below.rounds != 1 or below.shards[1:]):
                _refuse(
                    "with_indices=True, add_column() or batch(by_column)",
                    "the indices would begin anew in each shard, so store them in the data",
                )
            return _wrapped(below, node)
        if kind == _SHUFFLE:
            self.shuffles = True
            below = self._split(_unmixed(node.ex_iterable), sort=sort or not _has_seed(node))
            return _wrapped(below, self._reseeded(node))
        if kind == "RepeatExamplesIterable":
            shards, rounds = self._split(node.ex_iterable, sort=sort)
            is_endless = rounds is None or node.num_times is None
            return _Split(shards, None if is_endless else rounds * max(node.num_times, 0))
        if kind == "VerticallyConcatenatedMultiSourcesExamplesIterable":
            return self._split_concatenation(node, sort=sort)
        if kind in _INTERLEAVES:
            return self._split_interleave(node, sort=sort)
        if kind == "SkipExamplesIterable" and _count_files(node) > 1:
            return self._split_skip(node)
        if kind not in _UNSPLITTABLE:
            _refuse(f"a {kind}", "wrap its source in a stream of your own, with read_shard()")
        return self._unsplit(node)

    def _split_concatenation(self, node: _Node, *, sort: bool) -> _Split:
        shards = []
        for child in node.ex_iterables:
            below = self._split(child, sort=sort)
            if below.rounds is None:
                _refuse("repeat(None) before concatenate_datasets()", "repeat the result instead")
            shards += [
                _Shard(name, _changed(node, ex_iterables=[each]))
                for name, each in below.shards * below.rounds
            ]
        return _Split(_sorted(shards) if sort else shards)

    def _split_interleave(self, node: _Node, *, sort: bool) -> _Split:
        """Makes as many shards as the smallest source has, each with a part of every source."""
        sources = [self._split(child, sort=sort) for child in node.ex_iterables]
        ends = any if node.stopping_strategy == "first_exhausted" else all
        if not ends(source.rounds is not None for source in sources):
            _refuse("an endless interleave_datasets()", "use repeat(None) on its result instead")
        if hasattr(node, "generator"):
            node = self._reseeded(node)
        count = min(len(source.shards) for source in sources)
        shards = []
        for index in range(count):
            groups = [source.shards[index::count] for source in sources]
            children = [
                library.RepeatExamplesIterable(
                    library.VerticallyConcatenatedMultiSourcesExamplesIterable(
                        [shard.node for shard in group]
                    ),
                    source.rounds,
                )
                for group, source in zip(groups, sources, strict=True)
            ]
            name = _joint_name([shard for group in groups for shard in group])
            shards.append(_Shard(name, _changed(node, ex_iterables=children)))
        if count > 1 and node.stopping_strategy != _WITHOUT_REPLACEMENT:
            self.warnings = [
                f"interleave_datasets() applies {node.stopping_strategy!r} to each of {count} "
                "groups of shards, as it does under a DataLoader with as many workers. To use each "
                f"sample once, pass stopping_strategy={_WITHOUT_REPLACEMENT!r}"
            ]
        return _Split(shards)

    def _split_skip(self, node: _Node) -> _Split:
        """Counts off the skipped samples, so that they are the ones that `take` would give."""
        shards, rounds = self._split(node.ex_iterable, sort=False)
        mixes = any(_kind(each) in {_SHUFFLE, *_INTERLEAVES} for each in _walk(node))
        if rounds != 1 or mixes:
            _refuse(
                "skip() after shuffle(), repeat() or interleave_datasets()",
                "skip first, as in data.skip(n).shuffle(), and likewise take(n) before shuffling",
            )
        left = node.n
        with _random.preserve_all():
            for index, (name, below) in enumerate(shards):
                _random.seed_all(0)
                try:
                    samples = _instantiate(below, np.random.default_rng(0))
                    count = sum(1 for _ in itertools.islice(samples, left + 1))
                except Exception as error:
                    raise RuntimeError(f"skip() cannot read the shard {name}: {error}") from error
                if count > left:
                    first = _Shard(name, _changed(node, ex_iterable=below, n=left))
                    return _Split([first, *shards[index + 1 :]])
                left -= count
        return _Split([])

    def _unsplit(self, node: _Node) -> _Split:
        """Makes one shard of a node whose samples depend on the order of all that is below it."""
        sources = []
        for each in _walk(node):
            if _kind(each) in _SOURCES:
                sources += self._split(each, sort=False).shards
            elif hasattr(each, "generator") and not _has_seed(each):
                _refuse(
                    "take() or skip() after a shuffle or an interleave without a seed",
                    "pass a seed, or the trainers would choose different samples",
                )
            elif hasattr(each, "generator"):
                self._seeds.append(_seed(each))
        return _Split([_Shard(_joint_name(sources), node)])

    def _reseeded(self, node: _Node) -> _Node:
        seed = _seed(node) if _has_seed(node) else 0
        self._seeds.append(seed)
        return _changed(node, generator=_Reseeded(seed))


def _refuse(what: str, advice: str) -> NoReturn:
    _native.refuse(f"an IterableDataset with {what} cannot be read in lanes: {advice}")


def _kind(node: _Node) -> str:
    return type(node).__name__


def _walk(node: _Node) -> Iterator[_Node]:
    yield node
    children = [node.ex_iterable] if hasattr(node, "ex_iterable") else []
    for child in getattr(node, "ex_iterables", children):
        yield from _walk(child)


def _count_files(node: _Node) -> int:
    return sum(each.num_shards for each in _walk(node) if _kind(each) in _SOURCES)


def _unmixed(node: _Node) -> _Node:
    """Takes the node below a shuffle, and undoes its mixing of shards."""
    if _kind(node) == _MIXED_SHARDS:
        return node.ex_iterable
    # Release 5.0 uses an ordinary interleave for that.
    is_interleave = getattr(node, "stopping_strategy", None) == _WITHOUT_REPLACEMENT
    if is_interleave and datasets.__version__.startswith("5.0."):
        return library.VerticallyConcatenatedMultiSourcesExamplesIterable(node.ex_iterables)
    return node


def _changed(node: _Node, **attributes: object) -> _Node:
    node = copy.copy(node)
    node.__dict__.update(attributes)
    return node


def _wrapped(below: _Split, node: _Node) -> _Split:
    shards = [_Shard(name, _changed(node, ex_iterable=each)) for name, each in below.shards]
    return _Split(shards, below.rounds)


def _has_seed(node: _Node) -> bool:
    """Without a seed, NumPy takes 128 random bits, which is more than any seed that users give."""
    entropy = node.generator.bit_generator.seed_seq.entropy
    return not isinstance(entropy, int) or entropy < 2**64


def _seed(node: _Node) -> int:
    return int(copy.deepcopy(node.generator).integers(2**63))


def _name(arguments: dict[str, object]) -> str:
    """Names a shard by its generator's arguments. Those that differ between shards are lists."""
    sources = [value[0] for value in arguments.values() if isinstance(value, list) and value]
    if sources and isinstance(table := sources[0], datasets.Dataset):
        ends = table.with_format("arrow")[[0, len(table) - 1] if len(table) else []].to_pylist()
        return f"of {len(table)} rows with the checksum {zlib.crc32(ascii(ends).encode()):08x}"
    return name_of(sources or arguments)


def _joint_name(shards: list[_Shard]) -> str:
    names = [shard.name for shard in shards]
    return " + ".join(names if len(names) <= 8 else [*names[:7], f"{len(names) - 7} more"])


def _sorted(shards: list[_Shard]) -> list[_Shard]:
    if len({shard.name for shard in shards}) < len(shards):
        _refuse(
            "shuffle() without a seed, over shards that have no distinct names,",
            "pass a seed, so that the trainers agree on the order of the shards",
        )
    return sorted(shards, key=lambda shard: shard.name)


def _instantiate(node: _Node, seeds: np.random.Generator) -> _Node:
    """Copies a tree for one pass over it, as each node keeps its position in itself."""
    if _kind(node) == _MIXED_SHARDS:
        return _instantiate(node._interleave_shards(), seeds)
    node = _changed(node, _state_dict=None, _owned_loops_and_tasks=[])
    if hasattr(node, "ex_iterable"):
        node.ex_iterable = _instantiate(node.ex_iterable, seeds)
    if hasattr(node, "ex_iterables"):
        node.ex_iterables = [_instantiate(child, seeds) for child in node.ex_iterables]
    if isinstance(getattr(node, "generator", None), _Reseeded):
        node.generator = np.random.default_rng([node.generator.user_seed, seeds.integers(2**63)])
    return _Interleave(node) if _kind(node) in _INTERLEAVES else node


@dataclasses.dataclass
class _Interleave:
    """Gives what the library's interleave gives, without reading the sources in threads.

    Such threads would race for the global generators, so that a shard could not be replayed.
    """

    node: _Node

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "node"), name)  # A copy begins without one.

    def __iter__(self) -> Iterator[object]:
        return self._interleave(iter)

    @property
    def iter_arrow(self) -> Callable[[], Iterator[object]] | None:
        return self._iter_arrow if self.node.iter_arrow else None

    def _iter_arrow(self) -> Iterator[object]:
        return self._interleave(lambda source: source.iter_arrow())

    def _interleave(self, iterate: Callable[[_Node], Iterator[object]]) -> Iterator[object]:
        sources, strategy = self.node.ex_iterables, self.node.stopping_strategy
        exhausted: set[int] = set()

        def passes(index: int) -> Iterator[object]:
            """Marks a source as exhausted with its last item, and yields None for an empty one."""
            while True:
                items = iterate(sources[index])
                item = next(items, None)
                for following in items:
                    yield item
                    item = following
                exhausted.add(index)
                yield item
                sources[index]._init_state_dict()

        readers = [passes(index) for index in range(len(sources))]
        enough = 1 if strategy == "first_exhausted" else len(sources)
        for index in self.node._get_indices_iterator():
            if len(exhausted) >= enough:
                return
            is_spent = index in exhausted and strategy == _WITHOUT_REPLACEMENT
            if not is_spent and (item := next(readers[index])) is not None:
                yield item
