"""Runs the lanes, in the trainer or in DataLoader's processes.

A lane's reader holds an open shard and its shuffle buffers, so it stays in one process for as long
as the lane stays on this trainer. DataLoader cannot send a request to a chosen worker, so each
worker has a DataLoader of its own.
"""

from __future__ import annotations

import collections
import dataclasses
import weakref
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from torch.utils.data import Dataset

from .._data.loader_workers import WorkerOptions, load_in_workers
from .lanes import Batch, Cursor, Failure, Lanes


class Opening(NamedTuple):
    """Says where a reader begins. No two of a trainer's readers have the same serial number."""

    serial: int
    epoch: int
    lane: int
    cursor: Cursor


class Worker(NamedTuple):
    """Describes a loading process."""

    options: WorkerOptions
    number: int
    dataset: object
    pins_memory: bool


# A request has the reader whose next batch is wanted, and the serial numbers of all that are open.
_Request: TypeAlias = tuple[Opening | None, list[int]]
_Reply: TypeAlias = tuple[int, Batch | Failure] | None


class _Server(Dataset[_Reply]):
    """The data set that DataLoader sees. It holds the readers of one process."""

    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self._readers: dict[int, Iterator[Batch | Failure]] = {}
        # An open pipeline must be closed before Python's exit takes its modules apart.
        weakref.finalize(self, self._readers.clear)

    def __getitem__(self, request: _Request) -> _Reply:
        opening, serials = request
        for serial in self._readers.keys() - serials:
            del self._readers[serial]
        if opening is None:
            return None
        serial, epoch, lane, cursor = opening
        if serial not in self._readers:
            self._readers[serial] = self._lanes.read(epoch, lane, cursor)
        # Requests are sent ahead, so some come after the lane's end.
        batch = next(self._readers[serial], None)
        return None if batch is None else (serial, batch)


@dataclasses.dataclass
class _Queue:
    opening: Opening
    arrived: collections.deque[Batch | Failure] = dataclasses.field(
        default_factory=collections.deque
    )
    requested: int = 0
    taken: int = 0
    is_complete: bool = False


class _Requests:
    """The sampler that DataLoader sees. It asks for the batch that the engine will need first."""

    def __init__(self, queues: dict[int, _Queue]) -> None:
        self._queues = queues

    def __iter__(self) -> Iterator[_Request]:
        while True:
            waiting = [queue for queue in self._queues.values() if not queue.is_complete]
            if not waiting:
                yield None, []
                continue
            first = min(waiting, key=lambda queue: (queue.requested, queue.opening.lane))
            first.requested += 1
            yield first.opening, [queue.opening.serial for queue in waiting]


class Readers:
    """The readers that share a process, and the batches that have arrived from each."""

    def __init__(self, lanes: Lanes, worker: Worker | None) -> None:
        """Without a `worker`, the trainer reads each batch itself when that is needed."""
        self._server, self._worker = _Server(lanes), worker
        self._queues: dict[int, _Queue] = {}
        self._replies: Iterator[_Reply] | None = None
        self._error: Exception | None = None

    def __len__(self) -> int:
        return len(self._queues)

    def open(self, opening: Opening) -> None:
        # The counts begin anew, so that the next step is loaded before any later one.
        for queue in self._queues.values():
            queue.requested, queue.taken = queue.requested - queue.taken, 0
        self._queues[opening.serial] = _Queue(opening)

    def close(self, opening: Opening) -> None:
        del self._queues[opening.serial]

    def start(self) -> None:
        """Starts the worker, if there is to be one, without waiting for its first batch."""
        if self._worker is not None and self._replies is None:
            options, number, dataset, pins = self._worker
            self._replies = iter(
                load_in_workers(
                    self._server,
                    _Requests(self._queues),
                    options,
                    user_dataset=dataset,
                    workers=range(number, number + 1),
                    pin_memory=pins,
                )
            )

    def is_waiting_for(self, opening: Opening) -> bool:
        return not self._queues[opening.serial].arrived

    def receive(self, wanted: Opening) -> None:
        """Waits for one more batch. A worker's may be another reader's than the wanted one."""
        if self._error is not None:
            raise self._error
        try:
            if self._replies is None:
                reply = self._server[wanted, list(self._queues)]
            else:
                reply = next(self._replies)
        except Exception as error:
            self._error = error  # A reply is lost, so no later one can be used.
            raise
        if reply is not None and (queue := self._queues.get(reply[0])) is not None:
            batch = reply[1]
            queue.arrived.append(batch)
            queue.is_complete = isinstance(batch, Failure) or batch.cursor[2]

    def take(self, opening: Opening) -> Batch | Failure:
        queue = self._queues[opening.serial]
        while not queue.arrived:
            self.receive(opening)
        if isinstance(queue.arrived[0], Failure):
            return queue.arrived[0]  # It stays, as a regroup may drop the feed that asked for it.
        queue.taken += 1
        return queue.arrived.popleft()
