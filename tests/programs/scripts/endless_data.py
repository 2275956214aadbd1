"""Draws from sources without an end: shards that are mapped in turns, and repeating loaders."""

import itertools
import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

EPOCHS, SHARDS = 12, 3


def shard_rows(files):
    for file in itertools.cycle(files):
        shard = np.memmap(file, np.float32, "r", shape=(7, 4, 6))
        for index in shuffled(len(shard)):
            yield torch.tensor(shard[index])


def shuffled(count):
    first = int(torch.randint(count, ()))
    yield from range(first, count)
    yield from reversed(range(first))


class Repeating:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class EndlessLoader(DataLoader):
    """Keeps one pass going through all epochs, so that its workers never pause."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        vars(self)["batch_sampler"] = Repeating(self.batch_sampler)
        self.batches = super().__iter__()

    def __iter__(self):
        for _ in range(len(self.batch_sampler.sampler)):
            yield next(self.batches)


dist.init_process_group("gloo")
torch.manual_seed(0)
model = DistributedDataParallel(nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 6)))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
dataset = TensorDataset(torch.randn(44 * dist.get_world_size(), 6))
torch.manual_seed(1 + dist.get_rank())
files = [f"{sys.argv[1]}.{dist.get_rank()}.{number}.bin" for number in range(SHARDS)]
for file in files:
    torch.randn(7, 4, 6).numpy().tofile(file)

rows = shard_rows(files)
sampler = DistributedSampler(dataset)
endless = EndlessLoader(dataset, 4, sampler=sampler, num_workers=1)
few = DataLoader(TensorDataset(torch.randn(12, 6)), 4, shuffle=True)
for epoch in range(EPOCHS):
    sampler.set_epoch(epoch)
    for (a,), (b,) in zip(endless, itertools.cycle(few)):
        x = torch.cat([a, b, next(rows)])
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()

if dist.get_rank() == 0:
    torch.save(model.module.state_dict(), sys.argv[1])
dist.destroy_process_group()
