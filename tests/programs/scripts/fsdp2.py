"""A residual network sharded by fully_shard on a CPU mesh, with clipped gradients."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 20),
            nn.SiLU(),
            nn.Dropout(0.1),
            nn.Linear(20, width),
        )

    def forward(self, x):
        return x + self.body(x)


def main(out):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(11)
    inputs = torch.randn(240, 8)
    dataset = TensorDataset(inputs, (inputs @ torch.randn(8, 5)).tanh())
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=5, sampler=sampler)

    model = nn.Sequential(nn.Linear(8, 16), Residual(16), Residual(16), nn.Linear(16, 5))
    for layer in model:
        if isinstance(layer, Residual):
            fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    torch.manual_seed(12 + dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.7)

    largest_norm = 0.0
    for epoch in range(4):
        sampler.set_epoch(epoch)
        for x, y in loader:
            loss = F.mse_loss(model(x), y)
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            largest_norm = max(largest_norm, norm.full_tensor().item())
        scheduler.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {loss.item():.4f}")

    weights = {name: value.full_tensor() for name, value in model.state_dict().items()}
    if dist.get_rank() == 0:
        torch.save({**weights, "largest_norm": torch.tensor(largest_norm)}, out)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
