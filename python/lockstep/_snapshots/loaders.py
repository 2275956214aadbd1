"""Lets a pass over a DataLoader go on in another process, without loading what it has passed.

A pass remembers the generators and the sampler as they were when it began, and so can draw the same
indices again. Each batch from a worker process brings that process's generators and its copy of the
dataset's small fields. Workers that were not forked bring nothing, and then the batches are loaded
again.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter as BaseIterator

from . import followed
from .record import Live, Record
from .scopes import Scope

__all__ = ["BaseIterator", "Progress", "children_of", "install", "progress_of", "rebuild"]

_STATE_KEY = "lockstep worker state"
# While this is set, it is called with each batch.
on_batch: Callable[[Live], None] | None = None


@dataclasses.dataclass
class Progress:
    # This many batches have been taken.
    count: int
    # The pass has started the loader's workers, and not taken over those of an earlier pass.
    is_first: bool
    # These are records as bytes: "begin", "first index", and one for each worker's number.
    records: dict[str, bytes]
    # An endless pass sees its sampler's epoch change. These are the epochs, by their first index.
    epochs: dict[str, int]


@dataclasses.dataclass
class _Pass:
    loader: Callable[[], Any]
    is_first: bool
    records: dict[str, bytes]
    # These workers are still to get their records, with their next indices.
    unprimed: set[int] = dataclasses.field(default_factory=set)
    # This many indices are to be passed over before the next.
    skip: int = 0
    sent: int = 0
    epochs: dict[str, int] = dataclasses.field(default_factory=dict)
    is_being_rebuilt: bool = False

    def before_index(self) -> None:
        sampler: Live = getattr(getattr(self.loader(), "sampler", None), "__dict__", {})
        if type(epoch := sampler.get("epoch")) is not int:
            return
        if self.is_being_rebuilt:
            if (earlier := self.epochs.get(str(self.sent))) is not None:
                sampler["epoch"] = earlier
        elif epoch != next(reversed(self.epochs.values()), None):
            self.epochs[str(self.sent)] = epoch


class _Primed(NamedTuple):
    index: Live
    record: bytes


def _record(**objects: Live) -> bytes:
    # These imports come late, since a capture in turn asks this module about each pass.
    from .capture import Capture
    from .kinds.base import Depth

    return Capture({"": Scope(objects)}, Depth.SHALLOW).record.to_bytes()


def _apply(record: bytes, **objects: Live) -> None:
    from .kinds.base import Aim
    from .restore import Restore

    Restore(Record.from_bytes(record), {"": Scope(objects)}, Aim.REWIND)


def _sources(loader: Live) -> dict[str, Live]:
    names = ("sampler", "batch_sampler", "generator", "dataset")
    return {name: getattr(loader, name) for name in names}


def _pass_of(iterator: Live) -> _Pass | None:
    found: _Pass | None = vars(iterator).get("_lockstep_pass")
    return found


def _is_kept_by(loader: Live) -> bool:
    return bool(loader.persistent_workers and loader.num_workers > 0)


def _new_pass(loader: Live, is_first: bool, records: dict[str, bytes]) -> _Pass:
    # A cycle through a persistent iterator would keep its workers from ending with the loader.
    return _Pass(weakref.ref(loader) if _is_kept_by(loader) else lambda: loader, is_first, records)


def install() -> None:
    """Patches DataLoader. What it yields does not change."""
    loader_class: Any = DataLoader
    iterator_class: Any = BaseIterator
    fetcher_class: Any = _MapDatasetFetcher
    begin, fetch = loader_class.__iter__, fetcher_class.fetch
    take, next_index = iterator_class.__next__, iterator_class._next_index

    @functools.wraps(begin)
    def begin_pass(loader: Live) -> Live:
        records = {"begin": _record(**_sources(loader))}
        if _is_kept_by(loader) and loader._iterator is not None:
            if current := _pass_of(loader._iterator):
                current.records.pop("first index", None)
                current.records |= records
                current.is_first, current.sent, current.epochs = False, 0, {}
            return begin(loader)
        iterator = begin(loader)
        current = iterator._lockstep_pass = _new_pass(loader, True, records)
        current.before_index()
        # The workers have been sent their first indices already.
        current.sent = getattr(iterator, "_send_idx", 0)
        return iterator

    @functools.wraps(next_index)
    def draw_index(iterator: Live) -> Live:
        if (current := _pass_of(iterator)) is None:
            return next_index(iterator)
        for _ in range(current.skip):
            current.skip -= 1
            current.before_index()
            next_index(iterator)
            next(iterator._worker_queue_idx_cycle)
            current.sent += 1
        current.before_index()
        index = next_index(iterator)
        worker = current.sent % max(iterator._num_workers, 1)
        current.sent += 1
        if worker not in current.unprimed:
            return index
        current.unprimed.remove(worker)
        return _Primed(index, current.records[str(worker)])

    @functools.wraps(take)
    def take_batch(iterator: Live) -> Live:
        current = _pass_of(iterator)
        if current and iterator._num_yielded == 0 and iterator._num_workers == 0:
            # A sampler draws its seed only now, unless it has workers to feed.
            current.records["first index"] = _record(**_sources(current.loader()))
        batch = take(iterator)
        if type(batch) is dict and _STATE_KEY in batch:
            if current:
                current.records[str(batch["worker"])] = batch[_STATE_KEY]
            batch = batch["batch"]
        if on_batch is not None:
            on_batch(batch)
        return batch

    @functools.wraps(fetch)
    def fetch_with_state(fetcher: Live, index: Live) -> Live:
        # A dataset may have a loader of its own, within the worker.
        if (worker := get_worker_info()) is None or worker.dataset is not fetcher.dataset:
            return fetch(fetcher, index)
        sources = {"dataset": fetcher.dataset, "collate": fetcher.collate_fn}
        if type(index) is _Primed:
            _apply(index.record, **sources)
            index = index.index
        batch = fetch(fetcher, index)
        return {"batch": batch, "worker": worker.id, _STATE_KEY: _record(**sources)}

    loader_class.__iter__ = begin_pass
    iterator_class._next_index = draw_index
    iterator_class.__next__ = take_batch
    fetcher_class.fetch = fetch_with_state


def progress_of(iterator: Live) -> Progress | None:
    current = _pass_of(iterator)
    if current is None or current.loader() is None or not getattr(iterator, "_in_order", True):
        return None
    return Progress(
        iterator._num_yielded, current.is_first, dict(current.records), dict(current.epochs)
    )


def children_of(iterator: Live) -> dict[str, Live]:
    """Returns the loader, and the dataset's own generator if that can be resumed directly."""
    current = _pass_of(iterator)
    children = {"loader": current.loader()} if current else {}
    stream = getattr(vars(iterator).get("_dataset_fetcher"), "dataset_iter", None)
    return children | ({"stream": stream} if followed.is_generator(stream) else {})


def rebuild(iterator: Live, loader: Live, progress: Progress, stream: Live) -> None:
    """Makes `iterator`, which may be blank or in use, stand where `progress` says."""
    sources = _sources(loader)
    now = _record(**sources)
    if getattr(iterator, "_workers", None):
        iterator._shutdown_workers()
    iterator.__dict__.clear()
    current = _new_pass(loader, progress.is_first, progress.records)
    current.epochs, current.is_being_rebuilt = dict(progress.epochs), True
    if not progress.is_first:
        iterator.__init__(loader)

    workers = {int(name) for name in progress.records if name.isdigit()}
    is_indexed = not isinstance(loader.dataset, IterableDataset)
    if workers:
        current.skip, current.unprimed = progress.count, set(workers)
    iterator._lockstep_pass = current
    _apply(progress.records["begin"], **sources)
    if progress.is_first:
        iterator.__init__(loader)
    else:
        iterator._reset(loader)
    first_index = progress.records.get("first index")
    if first_index is not None:
        _apply(first_index, **sources)

    if stream is not None:
        iterator._dataset_fetcher.dataset_iter = stream
    elif not workers:
        step = iterator._next_index if is_indexed and loader.num_workers == 0 else iterator.__next__
        for _ in range(progress.count):
            step()
    iterator._num_yielded, current.is_being_rebuilt = progress.count, False
    _apply(now, **sources)
