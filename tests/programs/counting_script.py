"""A small DDP script for torchrun, whose rank 0 adds each step's number to the file `steps`.

usage: counting_script.py OUT [EPOCHS [WIDTH]]. With KEEP in the environment it names its state
itself, through lockstep.keep().
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

epochs, width = (*map(int, sys.argv[2:]), *(4, 32)[len(sys.argv) - 2 :])
dist.init_process_group("gloo")
torch.manual_seed(0)
dataset = TensorDataset(torch.randn(240, 8), torch.randn(240, 1))
net = nn.Sequential(nn.Linear(8, width), nn.Dropout(), nn.Linear(width, width), nn.Linear(width, 1))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, 4, sampler=sampler)
counts = {"steps": 0}
torch.manual_seed(dist.get_rank())

kept = None
if "KEEP" in os.environ:
    import lockstep

    kept = lockstep.keep(model=net, optimizer=optimizer, scheduler=scheduler, counts=counts)
    assert "lockstep._native" not in sys.modules

for epoch in kept.epochs(epochs) if kept else range(epochs):
    sampler.set_epoch(epoch)
    for x, y in kept.batches(loader) if kept else loader:
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        optimizer.step()
        counts["steps"] += 1
        if dist.get_rank() == 0:
            with Path("steps").open("a") as log:
                print(counts["steps"], file=log)
    scheduler.step()

if dist.get_rank() == 0:
    torch.save(net.state_dict() | {"steps": torch.tensor(counts["steps"])}, sys.argv[1])
dist.destroy_process_group()
