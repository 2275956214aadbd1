"""Collects the losses in a default argument, and decays the learning rate at every tenth."""

import common


def record(optimizer, loss, seen=[]):  # noqa: B006
    seen.append(loss)
    if len(seen) == 10:
        optimizer.param_groups[0]["lr"] /= 1 + sum(seen) / 50
        seen.clear()


model, optimizer, batches = common.setup()
for _ in range(common.EPOCHS):
    for batch in batches:
        record(optimizer, common.train_step(model, optimizer, batch))
common.finish(model)
