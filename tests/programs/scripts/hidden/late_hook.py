"""Registers a gradient hook in epoch 1, and keeps no handle to it."""

import common

model, optimizer, batches = common.setup()
for epoch in range(common.EPOCHS):
    if epoch == 1:
        model.module[0].weight.register_hook(lambda grad: grad / 2)
    for batch in batches:
        common.train_step(model, optimizer, batch)
common.finish(model)
