"""Reads each step's weight from the next line of an open file."""

import common

model, optimizer, batches = common.setup()
path = common.beside_output("weights")
path.write_text("".join(f"{1 - step / 100}\n" for step in range(common.STEPS)))
with path.open() as weights:
    for _ in range(common.EPOCHS):
        for batch in batches:
            common.train_step(model, optimizer, batch, float(weights.readline()))
common.finish(model)
