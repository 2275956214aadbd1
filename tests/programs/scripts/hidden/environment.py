"""Keeps the loss's weight in os.environ, and lowers it at every tenth step."""

import os

import common

model, optimizer, batches = common.setup()
os.environ["LOSS_WEIGHT"] = "1"
for step in range(common.STEPS):
    batch = batches[step % len(batches)]
    common.train_step(model, optimizer, batch, float(os.environ["LOSS_WEIGHT"]))
    if step % 10 == 9:
        os.environ["LOSS_WEIGHT"] = str(0.9 * float(os.environ["LOSS_WEIGHT"]))
common.finish(model)
