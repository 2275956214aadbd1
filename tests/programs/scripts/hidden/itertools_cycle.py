"""Keeps its place in the data in an itertools.cycle, whose period is not an epoch."""

import itertools

import common

model, optimizer, batches = common.setup()
stream = itertools.cycle(batches[:17])
for _ in range(common.EPOCHS):
    for _ in range(common.BATCHES):
        common.train_step(model, optimizer, next(stream))
common.finish(model)
