"""Keeps a running mean of the loss in a closure."""

import common


def running_mean():
    mean = 1.0

    def update(value):
        nonlocal mean
        mean = 0.9 * mean + 0.1 * value
        return mean

    return update


model, optimizer, batches = common.setup()
smooth, weight = running_mean(), 1.0
for _ in range(common.EPOCHS):
    for batch in batches:
        weight = 0.5 + smooth(common.train_step(model, optimizer, batch, weight))
common.finish(model)
