"""Hands the batches of a trainer's lanes to the engine."""

from __future__ import annotations

import collections
import copy
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import default_collate

from .. import _native, _process, _random
from .._data.device_feed import DeviceFeed
from .._data.loader import Collate
from .._data.loader_workers import WorkerOptions, refuse_if_cuda_in_fork, worker_count
from .._nested import leaves
from .lanes import START, Batch, Cursor, Failure, Lanes
from .readers import Opening, Readers, Worker
from .shards import ShardError, Shards, seed_for

# Each trainer holds all of a stream that it evaluates on.
_MAX_EVALUATED_SAMPLES = 1_000_000
# The job is warned if one of a trainer's lanes is idle for more than this part of an epoch.
_TOLERATED_IDLE_SHARE = 0.25
_TOLERATED_IDLE_STEPS = 10


class _Lane:
    """One of this trainer's lanes. It can go back to a batch whose step has not been committed."""

    def __init__(self, readers: Readers, opening: Opening) -> None:
        self.readers, self.opening = readers, opening
        # The batches that were taken from the reader and may be needed again, and their start.
        self._kept: collections.deque[Batch] = collections.deque()
        self._cursor_before_kept = opening.cursor
        self._given = 0
        readers.open(opening)

    def rewind(self, epoch: int, cursor: Cursor) -> bool:
        """Makes the batch at `cursor` the next one, and returns false if that takes rereading."""
        # Some releases of PyTorch turn a tuple into a list when they pin a batch.
        cursors = [*map(tuple, [self._cursor_before_kept, *(each.cursor for each in self._kept)])]
        if epoch != self.opening.epoch or cursor not in cursors:
            return False
        self._given = cursors.index(cursor)
        return True

    def next(self) -> Batch:
        if self._given == len(self._kept):
            batch = self.readers.take(self.opening)
            if isinstance(batch, Failure):
                refuse_if_cuda_in_fork(batch.message)
                raise ShardError(batch.message) from RuntimeError(batch.traceback)
            self._kept.append(batch)
        self._given += 1
        return self._kept[self._given - 1]

    def forget_all_but_last(self) -> None:
        """Call this when the engine reads the last batch, as the steps before it then count."""
        while self._given > 1:
            self._cursor_before_kept = self._kept.popleft().cursor
            self._given -= 1


def _copy_for_loss(data: object, device: torch.device) -> object:
    """Copies what the move to `device` will not, since the loss function may change its batch."""
    tensors = (leaf for _, leaf in leaves(data) if isinstance(leaf, torch.Tensor))
    known = {id(t): t.clone() if t.device.type == device.type else t for t in tensors}
    return copy.deepcopy(data, known)


@dataclasses.dataclass
class Findings:
    """What the lanes have to tell the loop, which collects it before each step's body."""

    warnings: list[str] = dataclasses.field(default_factory=list)
    needs_checkpoint: bool = False
    """A lane will fail in the next step, so this step's state should be saved."""
    has_idle_lane: bool = False


class _Feed:
    """Implements `_native.LaneFeed`."""

    def __init__(
        self, lanes: dict[int, _Lane], device: torch.device, loads_ahead: bool, findings: Findings
    ) -> None:
        self._lanes, self._findings = lanes, findings
        self._batches = DeviceFeed(_in_turns(lanes, device), device, loads_ahead)

    def prefetch(self) -> None:
        self._batches.prefetch()

    def read(self, lane: int) -> tuple[Any, int, Cursor]:
        data, (due, batch) = next(self._batches)
        if lane != due:
            raise AssertionError(f"the engine has read lane {lane} in the turn of lane {due}")
        self._lanes[lane].forget_all_but_last()
        self._findings.warnings += batch.warnings
        self._findings.needs_checkpoint |= batch.precedes_failure
        self._findings.has_idle_lane |= batch.cursor[2]
        return data, batch.samples, batch.cursor


def _in_turns(
    lanes: dict[int, _Lane], device: torch.device
) -> Iterator[tuple[object, tuple[int, Batch]]]:
    """Yields the batches in the order in which the engine reads them."""
    turns = collections.deque(sorted(lanes))
    while turns:
        batch = lanes[number := turns.popleft()].next()
        if not batch.cursor[2]:
            turns.append(number)
        yield _copy_for_loss(batch.data, device), (number, batch)


class StreamLoader:
    """Implements `_native.Stream`. The engine calls it from one thread at a time.

    The readers last from one feed to the next, so a regroup rereads only the lanes that have moved.
    """

    def __init__(
        self,
        dataset: object,
        shards: Shards,
        collate: Collate | None,
        options: WorkerOptions,
        device: torch.device,
        *,
        global_batch: int,
        micro_batch: int | None,
        seed: int,
        shuffle: bool,
        drop_last: bool,
    ) -> None:
        if micro_batch is None or not 0 < micro_batch <= global_batch:
            _native.refuse(
                "a stream is read in global_batch / micro_batch lanes, which is also the most "
                "trainers that the job can use; pass a micro_batch that divides global_batch"
            )
        self.worker_count = worker_count(dataset, options)
        self.lanes = Lanes(
            shards,
            global_batch // micro_batch,
            micro_batch,
            seed,
            shuffle,
            drop_last,
            collate or default_collate,
            None if self.worker_count else device,
        )
        self.dataset, self.options, self._device = dataset, options, device
        self._serials = itertools.count()
        self._findings = Findings(list(shards.warnings))
        self._has_warned_of_idling = False
        self.restart()
        if len(shards.names) < self.lanes.count:
            self._findings.warnings.append(
                f"the stream has fewer shards ({len(shards.names)}) than the job has lanes "
                f"({self.lanes.count}, which is global_batch / micro_batch). So it is split by "
                "sample: several lanes read the same shard, and each drops the others' samples. "
                "More shards would load faster, and a lane would move faster to another trainer"
            )

    def restart(self) -> None:
        """Drops the readers, so that the next feed's workers get a fresh copy of the data set."""
        pins = self._device.type == "cuda"
        self._processes = [
            Readers(self.lanes, Worker(self.options, number, self.dataset, pins))
            for number in range(self.worker_count)
        ] or [Readers(self.lanes, None)]
        self._open: dict[int, _Lane] = {}
        self._findings.has_idle_lane = False
        self._steps = self._idle_steps = 0

    def open_lanes(self, epoch: int, cursors: dict[int, Cursor]) -> _Feed:
        for number, lane in list(self._open.items()):
            if number not in cursors or not lane.rewind(epoch, cursors[number]):
                self._open.pop(number).readers.close(lane.opening)
        opened = []
        for number in sorted(cursors.keys() - self._open.keys()):
            opening = Opening(next(self._serials), epoch, number, cursors[number])
            self._open[number] = _Lane(min(self._processes, key=len), opening)
            opened.append(self._open[number])
        for lane in opened:
            lane.readers.start()
        if any(lane.opening.cursor != START for lane in opened):
            with _process.long_task("rereading a shard"):
                _await_first_batches(opened)
        return _Feed(dict(self._open), self._device, self.worker_count > 0, self._findings)

    def collect(self) -> Findings:
        """Call this once for each step that has a body."""
        findings = self._findings
        self._steps += 1
        self._idle_steps += findings.has_idle_lane
        tolerated = max(_TOLERATED_IDLE_STEPS, _TOLERATED_IDLE_SHARE * self._steps)
        if self._idle_steps > tolerated and not self._has_warned_of_idling:
            self._has_warned_of_idling = True
            findings.warnings.append(
                "the stream's shards are so uneven that a lane has ended long before the epoch, "
                "so many steps have less than global_batch samples. Make more shards, or even "
                "ones, or repeat the stream without end and give the job a number of steps"
            )
        collected = dataclasses.replace(findings)
        findings.warnings, findings.needs_checkpoint = [], False
        return collected


def _await_first_batches(lanes: list[_Lane]) -> None:
    """Receives from each worker in turn, as a worker is sent its next request only then."""
    while waiting := {
        id(lane.readers): lane for lane in lanes if lane.readers.is_waiting_for(lane.opening)
    }:
        for lane in waiting.values():
            lane.readers.receive(lane.opening)


def read_whole(shards: Shards, device: torch.device) -> list[object]:
    """Returns all of a stream's samples for an evaluation, in the same order on every trainer."""
    advice = "evaluate on a part of it, as with take(), or on a data set with indices"
    if shards.rounds is None:
        _native.refuse(f"the stream to evaluate on never ends; {advice}")
    samples = (
        sample
        for round_, shard in itertools.product(range(shards.rounds), range(len(shards.names)))
        for _, sample in shards.read(shard, seed_for("evaluation", round_, shard), device=device)
    )
    with _random.preserve_all(device), _process.long_task("reading a stream to evaluate on"):
        whole = list(itertools.islice(samples, _MAX_EVALUATED_SAMPLES + 1))
    if len(whole) > _MAX_EVALUATED_SAMPLES:
        _native.refuse(
            f"each trainer holds all of a stream that it evaluates on, and this one has more than "
            f"{_MAX_EVALUATED_SAMPLES:,} samples; {advice}"
        )
    return whole
