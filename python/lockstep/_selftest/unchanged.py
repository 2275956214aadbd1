"""A DDP script that knows nothing of Lockstep. It dawdles while there is a file called `hold`.

usage: unchanged.py DEVICE OUTPUT
"""

import os
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def _main(kind: str, output: str) -> None:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    # If the store made its own socket, it would listen on every interface.
    listener = socket.create_server((host, port)).detach() if rank == 0 else None
    store = TCPStore(host, port, size, is_master=rank == 0, master_listen_fd=listener)
    backend = "nccl" if kind == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)

    torch.manual_seed(0)
    points = torch.randn(2048, 20)
    dataset = TensorDataset(points, points[:, :4].sin())
    layers = nn.Linear(20, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(), nn.Linear(256, 4)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(kind))
    optimizer = torch.optim.AdamW(model.parameters())
    sampler: DistributedSampler[int] = DistributedSampler(dataset)
    for epoch in range(20):
        sampler.set_epoch(epoch)
        for x, y in DataLoader(dataset, 32, sampler=sampler):
            optimizer.zero_grad()
            (model(x.to(kind)) - y.to(kind)).square().mean().backward()
            optimizer.step()
            time.sleep(0.05 * Path("hold").exists())
    if rank == 0:
        torch.save(model.module.cpu().state_dict(), output)
    dist.destroy_process_group()


if __name__ == "__main__":
    _main(*sys.argv[1:])
