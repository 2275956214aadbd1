"""A reproducible job that needs no files. Its arguments are its steps, and a pause in each pass."""

import sys
import time

import torch
from torch import nn

import lockstep

torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(600, 8), torch.randint(3, (600,)))
model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 3))
optimizer = torch.optim.AdamW(model.parameters())
run = lockstep.Run(model, optimizer, data, global_batch=24, micro_batch=4, reproducible=True)


def loss(batch):
    time.sleep(float(sys.argv[2]))
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


for _ in run.steps(loss, max_steps=int(sys.argv[1])):
    optimizer.step()
