"""The model, data and step of the scripts in this folder, which differ in where they keep state."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

EPOCHS, BATCHES = 4, 18
STEPS = EPOCHS * BATCHES


def setup():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 8), nn.Tanh(), nn.Linear(8, 2))
    truth = torch.randn(6, 2)
    torch.manual_seed(1 + dist.get_rank())
    batches = [(x, (x @ truth).sin()) for x in torch.randn(BATCHES, 8, 6)]
    optimizer = torch.optim.SGD(net.parameters(), 0.05, momentum=0.9)
    return DistributedDataParallel(net), optimizer, batches


def train_step(model, optimizer, batch, weight=1.0):
    """Takes one step on `weight` times the loss, and returns the loss without the weight."""
    x, y = batch
    loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    (weight * loss).backward()
    optimizer.step()
    return loss.item()


def beside_output(suffix):
    """Returns a path of this rank's own, which is the same in every run with this output."""
    return Path(f"{sys.argv[1]}.{dist.get_rank()}.{suffix}")


def finish(model):
    if dist.get_rank() == 0:
        torch.save(dict(model.module.state_dict()), sys.argv[1])
    dist.destroy_process_group()
