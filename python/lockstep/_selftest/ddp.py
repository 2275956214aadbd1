"""The process group of a script that is written for torchrun."""

import contextlib
import os
import socket
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]


@contextlib.contextmanager
def process_group(kind: str) -> Iterator[torch.device]:
    """Joins the group that torchrun's variables describe, and yields this rank's device."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    device = torch.device("cpu")
    if kind == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    # If the store made its own socket, it would listen on every interface.
    listener = socket.create_server((host, port)).detach() if rank == 0 else None
    store = TCPStore(host, port, size, is_master=rank == 0, master_listen_fd=listener)
    backend = "nccl" if kind == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    yield device
    dist.destroy_process_group()
