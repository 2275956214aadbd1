"""A classifier of made-up data. Its arguments are the epochs and the file for the weights."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import lockstep

epochs, output = int(sys.argv[1]), sys.argv[2]
device = lockstep.device()

torch.manual_seed(0)
points = torch.randn(2048, 20)
dataset = TensorDataset(points, points[:, :4].argmax(1))
model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 4)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
run = lockstep.Run(model, optimizer, dataset, global_batch=64, micro_batch=32)

for epoch in run.epochs(epochs):
    for _ in epoch.steps(lambda batch: F.cross_entropy(model(batch[0]), batch[1])):
        optimizer.step()

if run.is_leader:
    torch.save(model.state_dict(), output)
