"""Keeps the model's outputs from each epoch's start in an lru_cache, as soft targets."""

import functools

import torch

import common

model, optimizer, batches = common.setup()


@functools.lru_cache(maxsize=1)
@torch.no_grad()
def soft_targets(epoch):
    return [model.module(x) for x, _ in batches]


for epoch in range(common.EPOCHS):
    for i, (x, y) in enumerate(batches):
        common.train_step(model, optimizer, (x, 0.7 * y + 0.3 * soft_targets(epoch)[i]))
common.finish(model)
