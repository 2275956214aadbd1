"""Picks its batches with the C library's rand(), whose state no Python object holds."""

import ctypes

import common

model, optimizer, batches = common.setup()
libc = ctypes.CDLL(None)
libc.srand(5)
for _ in range(common.STEPS):
    common.train_step(model, optimizer, batches[libc.rand() % len(batches)])
common.finish(model)
