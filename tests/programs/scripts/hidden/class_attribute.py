"""Sums the losses in a class attribute, which sets the next epoch's learning rate."""

import common


class Stats:
    total = 0.0


model, optimizer, batches = common.setup()
for _ in range(common.EPOCHS):
    optimizer.param_groups[0]["lr"] = 0.05 / (1 + Stats.total / 20)
    for batch in batches:
        Stats.total += common.train_step(model, optimizer, batch)
common.finish(model)
