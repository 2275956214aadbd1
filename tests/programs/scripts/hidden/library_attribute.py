"""Counts its steps in an attribute that it puts on one of PyTorch's modules."""

import torch

import common

model, optimizer, batches = common.setup()
torch.utils.steps_taken = 0
for _ in range(common.EPOCHS):
    for batch in batches:
        common.train_step(model, optimizer, batch, 0.98**torch.utils.steps_taken)
        torch.utils.steps_taken += 1
common.finish(model)
