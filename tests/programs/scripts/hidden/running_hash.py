"""Feeds the losses to a hashlib object, whose digest orders the next epoch."""

import hashlib
import random

import common

model, optimizer, batches = common.setup()
digest = hashlib.sha256()
for _ in range(common.EPOCHS):
    for batch in random.Random(digest.digest()).sample(batches, len(batches)):
        digest.update(common.train_step(model, optimizer, batch).hex().encode())
common.finish(model)
