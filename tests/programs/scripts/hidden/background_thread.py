"""Takes its batches from a queue, which a thread fills in an order of its own."""

import queue
import random
import threading

import common


def produce(batches, ready):
    rng = random.Random(1)
    for _ in range(common.STEPS):
        ready.put(rng.choice(batches))


model, optimizer, batches = common.setup()
ready = queue.Queue(maxsize=4)
threading.Thread(target=produce, args=(batches, ready), daemon=True).start()
for _ in range(common.STEPS):
    common.train_step(model, optimizer, ready.get())
common.finish(model)
