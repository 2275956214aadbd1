"""Deals a stream's shards to the lanes, and reads a lane from a cursor."""

from __future__ import annotations

import dataclasses
import math
import traceback
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import torch

from .. import _random
from .._data.loader import Collate
from .checksum import checksum
from .shards import ShardError, Shards, in_groups, one_line, seed_for

# The engine's cursor has two numbers, and says whether the lane has ended. Both numbers are about
# the lane's next sample. The first has the number of its piece in the lane, and above that the
# sample's checksum, or 0. The second is its position in the shard.
Cursor: TypeAlias = tuple[int, int, bool]
_PIECE_BITS = 32
START: Cursor = (0, 0, False)
_ENDED: Cursor = (0, 0, True)
# An endless lane ends if it finds nothing in this many rounds through its shards.
_MAX_EMPTY_ROUNDS = 100


class Piece(NamedTuple):
    """The samples of a shard whose position, modulo `period`, is in `stripe`."""

    shard: int
    period: int = 1
    stripe: range = range(1)


def deal(order: list[int], lane: int, lanes: int) -> list[Piece]:
    """Returns a lane's part of the shards in `order`, which is exactly one in `lanes` of them.

    The lanes take whole shards in turn. The shards that are left over are each cut into stripes,
    and each lane takes the same number of consecutive stripes, from one or two of those shards.
    """
    whole = len(order) - len(order) % lanes
    pieces = [Piece(shard) for shard in order[lane:whole:lanes]]
    if left_over := order[whole:]:
        divisor = math.gcd(len(left_over), lanes)
        period, width = lanes // divisor, len(left_over) // divisor
        index, first = divmod(lane * width, period)
        pieces.append(Piece(left_over[index], period, range(first, min(first + width, period))))
        if first + width > period:
            pieces.append(Piece(left_over[index + 1], period, range(first + width - period)))
    return pieces


class Batch(NamedTuple):
    """A lane's micro-batch."""

    data: object
    samples: int
    cursor: Cursor
    """Where the lane's next micro-batch begins."""
    warnings: tuple[str, ...]
    precedes_failure: bool = False


class Failure(NamedTuple):
    """A ShardError, which takes the place of the micro-batch that it prevents."""

    message: str
    traceback: str


class _Sample(NamedTuple):
    piece: int
    shard: int
    position: int
    value: object


class _Collated(NamedTuple):
    data: object
    samples: int
    start: Cursor
    end: Cursor


@dataclasses.dataclass(frozen=True)
class Lanes:
    """All that decides a job's micro-batches."""

    shards: Shards
    count: int
    micro_batch: int
    seed: int
    shuffle: bool
    drop_last: bool
    collate: Collate
    device: torch.device | None
    """This device is seeded too. It is None if workers do the loading, as they cannot use a GPU."""

    def read(self, epoch: int, lane: int, cursor: Cursor) -> Iterator[Batch | Failure]:
        """Yields the lane's micro-batches from `cursor` on. The last has ended, or is a Failure.

        It reads one micro-batch ahead, in order to announce the lane's end or its failure.
        """
        warnings: list[str] = []
        held: _Collated | None = None
        try:
            for following in self._collated(epoch, lane, cursor, warnings):
                if held is not None:
                    yield Batch(held.data, held.samples, following.start, tuple(warnings))
                    warnings.clear()
                held = following
        except ShardError as error:
            if held is not None:
                yield Batch(held.data, held.samples, held.end, tuple(warnings), True)
            yield Failure(str(error), "".join(traceback.format_exception(error.__cause__)))
        else:
            data, samples = (None, 0) if held is None else (held.data, held.samples)
            yield Batch(data, samples, _ENDED, tuple(warnings))

    def _collated(
        self, epoch: int, lane: int, cursor: Cursor, warnings: list[str]
    ) -> Iterator[_Collated]:
        for group in in_groups(self._samples(epoch, lane, cursor, warnings), self.micro_batch):
            if self.drop_last and len(group) < self.micro_batch:
                return
            first, last = group[0], group[-1]
            start = (checksum(first.value) << _PIECE_BITS | first.piece, first.position, False)
            seed = seed_for(self.seed, "collate", epoch, lane, first.piece, first.position)
            _random.seed_all(seed, self.device)
            try:
                data = self.collate([sample.value for sample in group])
            except Exception as error:
                shards = map(self.shards.describe, dict.fromkeys(each.shard for each in group))
                raise ShardError(
                    f"cannot collate samples of {' and '.join(shards)}: {one_line(error)}"
                ) from error
            yield _Collated(data, len(group), start, (last.piece, last.position + 1, False))

    def _samples(
        self, epoch: int, lane: int, cursor: Cursor, warnings: list[str]
    ) -> Iterator[_Sample]:
        (expected, first), start = divmod(cursor[0], 1 << _PIECE_BITS), cursor[1]
        per_round = len(deal(list(range(len(self.shards.names))), lane, self.count))
        empty_pieces = 0
        for number, round_, piece in self._pieces(epoch, lane, first, per_round):
            # The lanes that share a shard must see the same samples, so the seed is not the lane's.
            seed = seed_for(self.seed, "shard", epoch, round_, piece.shard)
            empty_pieces += 1
            for position, value in self.shards.read(piece.shard, seed, start, self.device):
                if expected and checksum(value) != expected:
                    warnings.append(self._describe_change(piece, "has another sample"))
                expected = 0
                if position % piece.period in piece.stripe:
                    empty_pieces = 0
                    yield _Sample(number, piece.shard, position, value)
            if expected:
                warnings.append(self._describe_change(piece, "has no sample"))
            if self.shards.rounds is None and empty_pieces > _MAX_EMPTY_ROUNDS * per_round:
                return
            expected = start = 0

    def _pieces(
        self, epoch: int, lane: int, first: int, per_round: int
    ) -> Iterator[tuple[int, int, Piece]]:
        """Yields the number, the round and the content of each of the lane's pieces."""
        round_ = first // per_round
        while self.shards.rounds is None or round_ < self.shards.rounds:
            order = list(range(len(self.shards.names)))
            if self.shuffle or self.shards.shuffles:
                order.sort(key=lambda shard: seed_for(self.seed, "order", epoch, round_, shard))
            for number, piece in enumerate(deal(order, lane, self.count), round_ * per_round):
                if number >= first:
                    yield number, round_, piece
            round_ += 1

    def _describe_change(self, piece: Piece, finding: str) -> str:
        return (
            f"{self.shards.describe(piece.shard)} {finding} where the job had stopped reading it, "
            "so some of its samples may be repeated or missed. Unless you have changed the data, "
            "give every node the same files, and draw only from the global generators"
        )
