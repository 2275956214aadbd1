"""A reference workload on the Python module, with the tuned peer's model, optimizer and data.

usage: lockstep run module_trainer.py KIND
"""

import sys

import torch
import workloads
from peers import Batch, Samples, build
from reference_models import cross_entropy

import lockstep


class IndexedSamples(Samples):
    def __getitems__(self, indices: list[int]) -> Batch:
        return self[torch.tensor(indices)]


def main(kind: str) -> None:
    model, optimizer = build("floor", kind, lockstep.device())
    size = workloads.MICRO_BATCH[kind]
    run = lockstep.Run(
        model,
        optimizer,
        IndexedSamples(kind, lockstep.device()),
        global_batch=workloads.TRAINERS * size,
        micro_batch=size,
        collate_fn=lambda batch: batch,
        num_workers=0,
    )
    for _ in run.steps(lambda batch: cross_entropy(model(batch[0]), batch[1]), max_steps=10**9):
        optimizer.step()


if __name__ == "__main__":
    main(sys.argv[1])
