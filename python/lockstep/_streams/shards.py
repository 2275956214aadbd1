"""What every kind of stream provides, and the protocol for a user's own stream."""

import abc
import hashlib
import inspect
import itertools
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch.utils.data._utils import worker as torch_worker

from .. import _native, _random
from .._nested import leaves

# This version covers all that gives a stored cursor its meaning: the order of the shards, how they
# are dealt to the lanes, the seeds, and the cursor's fields.
_FORMAT = 1
# Torch is seeded for each sample. Python and NumPy take ten times as long to seed, so they are
# seeded once for this many.
BLOCK = 16
_WORDS_IN_A_NAME = 4
_FOLDERS_AND_QUERY = re.compile(r"^[^?]*/|\?.*")

_T = TypeVar("_T")


class Stream(Protocol):
    """A user's own stream."""

    @property
    def shards(self) -> Sequence[Any]:
        """One value for each shard, such as its path, in the same order on every trainer."""

    def read_shard(self, shard: Any, /) -> Iterable[object]:  # noqa: ANN401
        """Yields the shard's samples. With a parameter `start`, it can begin at that sample."""


class ShardError(RuntimeError):
    """Reading or collating a shard's samples raised an exception, which is this one's cause."""


def one_line(error: Exception) -> str:
    return " ".join([f"{type(error).__name__}:", *str(error).split()])


def seed_for(*purpose: int | str) -> int:
    """Returns 63 bits that follow from the arguments alone, in any version of any library."""
    digest = hashlib.blake2b(" ".join(map(str, purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def name_of(source: object) -> str:
    """Names a shard by the paths and numbers in the value that stands for it, if there are any."""
    values = (value for _, value in itertools.islice(leaves(source), 4 * _WORDS_IN_A_NAME))
    words = dict.fromkeys(str(v) for v in values if isinstance(v, str | os.PathLike | int))
    return " ".join(itertools.islice(words, _WORDS_IN_A_NAME))


def in_groups(samples: Iterator[_T], size: int) -> Iterator[list[_T]]:
    """Takes `size` samples at a time, which depend neither on the process nor on its other work."""
    while True:
        # A pipeline that knew of its loading process would split or seed itself by that.
        info, torch_worker._worker_info = torch_worker._worker_info, None
        try:
            group = list(itertools.islice(samples, size))
        finally:
            torch_worker._worker_info = info
        if not group:
            return
        restore_generators = _random.remember_python_and_numpy()
        yield group
        restore_generators()


class Shards(abc.ABC):
    """A stream whose shards can each be read alone, any number of times and in any process."""

    kind: str
    names: list[str]
    """Each shard's name, which may be empty. One that has several files joins theirs by " + "."""
    rounds: int | None = 1
    """How often an epoch goes through the shards. With None, it never ends."""
    shuffles = False
    """Whether the user's pipeline asks for the shards in a random order."""
    seeds: Sequence[int] = ()
    """The seeds that the user gave to the pipeline's shuffles."""
    can_seek = False
    warnings: Sequence[str] = ()
    """The ways in which the shards differ from the pipeline as a whole."""

    @abc.abstractmethod
    def open(self, shard: int, seed: int, start: int) -> Iterable[object]:
        """Returns the shard's samples from `start` on, which is 0 unless `can_seek`.

        `seed` is for the generators that the pipeline holds, such as that of a shuffle buffer.
        """

    def read(
        self, shard: int, seed: int, start: int = 0, device: torch.device | None = None
    ) -> Iterator[tuple[int, object]]:
        """Yields each position from `start` on with its sample, and seeds the work on each.

        A caller that does anything else between two samples must take them with `in_groups`.
        """
        # The code before a generator's loop runs with its first sample, and must see the same seed
        # after a seek. So a seek goes to the sample before a block, which is then dropped.
        position = max(start - start % BLOCK - 1, 0) if self.can_seek else 0
        try:
            _random.seed_all(seed, device)
            for sample in self.open(shard, seed, position):
                if position >= start:
                    yield position, sample
                position += 1
                reseed = _random.seed_torch if position % BLOCK else _random.seed_all
                reseed(seed_for(seed, position), device)
        except Exception as error:
            raise ShardError(
                f"cannot read {self.describe(shard)} beyond its first {position} samples: "
                f"{one_line(error)}"
            ) from error

    def describe(self, shard: int) -> str:
        return f"the shard {self.names[shard]}" if self.names[shard] else f"shard {shard}"

    def fingerprint(self) -> dict[str, str]:
        """Returns the stream's entries in the job's fingerprint."""
        # Nodes may differ in the files' folders, and runs in the signatures of their URLs.
        files = [
            _FOLDERS_AND_QUERY.sub("", part) for name in self.names for part in name.split(" + ")
        ]
        checksum = zlib.crc32(ascii((files, list(self.seeds))).encode())
        return {
            "data.stream": f"{self.kind}, in format {_FORMAT}",
            "data.shards": str(len(self.names)),
            "data.shard names and seeds (sort a list of files)": f"checksum {checksum:08x}",
        }


class OwnShards(Shards):
    """Adapts a `Stream`."""

    kind = "the script's own"

    def __init__(self, stream: Stream) -> None:
        shards = getattr(stream, "shards", None)
        is_list = hasattr(shards, "__len__") and hasattr(shards, "__getitem__")
        if not is_list or isinstance(shards, str | bytes | dict):
            _native.refuse(
                f"the stream has read_shard(), but its `shards` is a {type(shards).__name__}; "
                "make it a list with a value for each shard, such as its path"
            )
        self._stream, self._shards = stream, list(stream.shards)
        self.names = [name_of(shard) for shard in self._shards]
        self.can_seek = "start" in inspect.signature(stream.read_shard).parameters

    def open(self, shard: int, seed: int, start: int) -> Iterable[object]:
        options = {"start": start} if self.can_seek else {}
        return self._stream.read_shard(self._shards[shard], **options)
