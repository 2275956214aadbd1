"""One rank of a PyTorch peer. Rank 0 prints the time at which each step ended, as a JSON list.

usage: peers.py stock|tuned|floor KIND STEPS, in the environment that torchrun would give it.
"""

import gzip
import itertools
import json
import sys
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
import workloads
from reference_models import cross_entropy, default_model
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

Batch = tuple[Tensor, Tensor]


def as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class Samples(Dataset[Batch]):
    """The workload's data. It takes one index, or a tensor of them."""

    def __init__(self, kind: str) -> None:
        if kind == "gpt":
            windows = as_tensor(workloads.TEXT.read_bytes()).long().unfold(0, 65, 64)
            self.inputs, self.targets = windows[:, :-1], windows[:, 1:]
        else:
            pixels = as_tensor(gzip.decompress(workloads.IMAGES.read_bytes())[16:])
            self.inputs = pixels.view(-1, 1, 28, 28)
            self.targets = as_tensor(gzip.decompress(workloads.LABELS.read_bytes())[8:]).long()

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int | Tensor) -> Batch:
        inputs = self.inputs[index]
        return inputs / 255 if inputs.dtype == torch.uint8 else inputs, self.targets[index]


def textbook_batches(samples: Samples, size: int) -> Iterator[Batch]:
    sampler: DistributedSampler[Batch] = DistributedSampler(samples)
    loader = DataLoader(samples, batch_size=size, sampler=sampler)
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from loader


def indexed_batches(samples: Samples, size: int) -> Iterator[Batch]:
    world = dist.get_world_size()
    for epoch in itertools.count():
        order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(epoch))
        order = order[: len(order) // world * world]
        for indices in torch.split(order[dist.get_rank() :: world], size):
            yield samples[indices]


def build(peer: str, kind: str) -> tuple[nn.Module, torch.optim.Optimizer]:
    model = default_model(kind)
    if peer == "stock":
        model = DistributedDataParallel(model)
        return model, torch.optim.AdamW(model.parameters(), lr=workloads.LEARNING_RATE)
    model = model.to(memory_format=torch.channels_last)
    if peer == "tuned":
        model = DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)
    return model, torch.optim.AdamW(model.parameters(), lr=workloads.LEARNING_RATE, fused=True)


def main(peer: str, kind: str, steps: int) -> None:
    dist.init_process_group("gloo")
    model, optimizer = build(peer, kind)
    load = textbook_batches if peer == "stock" else indexed_batches
    batches = load(Samples(kind), workloads.MICRO_BATCH[kind])
    dist.barrier()  # The floor's processes must run at the same time too.
    times = []
    for inputs, targets in itertools.islice(batches, steps):
        optimizer.zero_grad()
        torch.autograd.backward(cross_entropy(model(inputs), targets))
        optimizer.step()
        times.append(time.time())
    dist.barrier()
    if dist.get_rank() == 0:
        print(json.dumps(times))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
