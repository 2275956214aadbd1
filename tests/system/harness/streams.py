"""Reads a stream's lanes as the engine does, to see every batch and cursor."""

import torch

from lockstep._data.loader_workers import WorkerOptions
from lockstep._streams.kinds import shards_of
from lockstep._streams.lanes import START
from lockstep._streams.loader import StreamLoader


def loader_of(stream, lanes=3, micro_batch=4, workers=0, collate=list, **options):
    return StreamLoader(
        stream,
        shards_of(stream),
        collate,
        WorkerOptions(workers, None, False, set()),
        torch.device("cpu"),
        global_batch=lanes * micro_batch,
        micro_batch=micro_batch,
        **{"seed": 0, "shuffle": True, "drop_last": False} | options,
    )


def read_epoch(make_loader, epoch=0, move_every=None, max_steps=None):
    """Returns each step's batches by lane. A new loader takes over after `move_every` steps."""
    loader = make_loader()
    cursors = dict.fromkeys(range(loader.lanes.count), START)
    feed, steps = loader.open_lanes(epoch, cursors), []
    while cursors and len(steps) != max_steps:
        if move_every and steps and len(steps) % move_every == 0:
            loader = make_loader()
            feed = loader.open_lanes(epoch, cursors)
        read = {lane: feed.read(lane) for lane in cursors}
        feed.prefetch()
        assert not [text for text in loader.collect().warnings if "stopped reading" in text]
        steps.append({lane: batch for lane, (batch, samples, _) in read.items() if samples})
        cursors = {lane: cursor for lane, (_, _, cursor) in read.items() if not cursor[2]}
    return steps


def samples_in(steps):
    return [sample for step in steps for batch in step.values() for sample in batch]
