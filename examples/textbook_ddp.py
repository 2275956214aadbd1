"""A classifier of made-up data. Its arguments are the epochs and the file for the weights."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

epochs, output = int(sys.argv[1]), sys.argv[2]
gpus = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if gpus else "cpu")
if gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if gpus else "gloo")

torch.manual_seed(0)
points = torch.randn(2048, 20)
dataset = TensorDataset(points, points[:, :4].argmax(1))
model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 4)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
wrapped = DistributedDataParallel(model)
sampler: DistributedSampler[int] = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=32, sampler=sampler)

for epoch in range(epochs):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        F.cross_entropy(wrapped(x.to(device)), y.to(device)).backward()
        optimizer.step()

if dist.get_rank() == 0:
    torch.save(model.state_dict(), output)
dist.barrier()
dist.destroy_process_group()
