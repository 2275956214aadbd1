"""A reference workload whose samples are loaded one by one, by index or from a stream.

usage: lockstep run stream_trainer.py KIND indexed|stream NUM_WORKERS [STEP]

After STEP, the trainer that does not lead dies.
"""

import os
import signal
import sys
from collections.abc import Iterator

import workloads
from peers import Batch, Samples, build
from reference_models import cross_entropy

import lockstep

# No job gets to the end of an epoch, where both forms would start new loading processes.
SHARDS = 1000
STEPS_PER_SHARD = 90


class Repeated:
    """The workload's samples, over and over. `shards` cuts its indices into ranges."""

    def __init__(self, kind: str) -> None:
        self.samples, size = Samples(kind), STEPS_PER_SHARD * workloads.MICRO_BATCH[kind]
        self.shards = [range(n * size, (n + 1) * size) for n in range(SHARDS)]

    def __len__(self) -> int:
        return self.shards[-1].stop

    def __getitem__(self, index: int) -> Batch:
        return self.samples[index % len(self.samples)]


class Streamed:
    def __init__(self, data: Repeated) -> None:
        self.data, self.shards = data, data.shards

    def read_shard(self, indices: range) -> Iterator[Batch]:
        return map(self.data.__getitem__, indices)


def main(kind: str, form: str, workers: str, last_step: str = "0") -> None:
    model, optimizer = build("floor", kind, lockstep.device())
    size, data = workloads.MICRO_BATCH[kind], Repeated(kind)
    run = lockstep.Run(
        model,
        optimizer,
        Streamed(data) if form == "stream" else data,
        global_batch=workloads.TRAINERS * size,
        micro_batch=size,
        num_workers=int(workers),
    )
    for step in run.steps(lambda batch: cross_entropy(model(batch[0]), batch[1]), max_steps=10**9):
        optimizer.step()
        if step.number == int(last_step) and not run.is_leader:
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
