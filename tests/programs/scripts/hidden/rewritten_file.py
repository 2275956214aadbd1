"""Adds every tenth loss to a sum in a file on disk, which sets the learning rate."""

import common

model, optimizer, batches = common.setup()
path = common.beside_output("total")
path.write_text("0")
for step in range(common.STEPS):
    loss = common.train_step(model, optimizer, batches[step % len(batches)])
    if step % 10 == 9:
        path.write_text(str(float(path.read_text()) + loss))
        optimizer.param_groups[0]["lr"] = 0.05 / (1 + float(path.read_text()))
common.finish(model)
