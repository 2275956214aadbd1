"""Takes a weight from a generator expression at every tenth step."""

import common

model, optimizer, batches = common.setup()
boosts = (1 + 1 / n for n in range(1, 100))
for step in range(common.STEPS):
    weight = next(boosts) if step % 10 == 0 else 1.0
    common.train_step(model, optimizer, batches[step % len(batches)], weight)
common.finish(model)
