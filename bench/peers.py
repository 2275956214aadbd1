"""One rank of a PyTorch peer, in the environment that torchrun would give it.

It trains until it is ended, and rank 0 prints step events like Lockstep's.
"""

import argparse
import contextlib
import gzip
import itertools
import json
import os
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import workloads
from reference_models import Classifier, cross_entropy, default_model
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

Batch = tuple[Tensor, Tensor]
CPU = torch.device("cpu")
# Events go out together, so that printing them takes no part of a step's time.
PRINT_SECONDS = 0.05


def as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class Samples(Dataset[Batch]):
    """The workload's data. It takes one index, or a tensor of them."""

    def __init__(self, kind: str, device: torch.device = CPU) -> None:
        if kind == "gpt":
            windows = as_tensor(workloads.TEXT.read_bytes()).long().unfold(0, 65, 64)
            self.inputs, self.targets = windows[:, :-1], windows[:, 1:]
        else:
            pixels = as_tensor(gzip.decompress(workloads.IMAGES.read_bytes())[16:])
            self.inputs = pixels.view(-1, 1, 28, 28)
            self.targets = as_tensor(gzip.decompress(workloads.LABELS.read_bytes())[8:]).long()
        self.inputs, self.targets = self.inputs.to(device), self.targets.to(device)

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


def indexed_batches(samples: Samples, size: int, rank: int, world: int) -> Iterator[Batch]:
    for epoch in itertools.count():
        order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(epoch))
        order = order[: len(order) // world * world].to(samples.targets.device)
        for indices in torch.split(order[rank::world], size):
            yield samples[indices]


def build(
    peer: str, kind: str, device: torch.device = CPU
) -> tuple[nn.Module, torch.optim.Optimizer]:
    model = (Classifier((784,), workloads.WIDE) if kind == "wide" else default_model(kind)).to(
        device
    )
    if peer == "stock":
        model = DistributedDataParallel(model)
        return model, torch.optim.AdamW(model.parameters(), lr=workloads.LEARNING_RATE)
    model = model.to(memory_format=torch.channels_last)
    if peer in ("tuned", "accumulating"):
        # static_graph does not go with no_sync().
        model = DistributedDataParallel(
            model, gradient_as_bucket_view=True, static_graph=peer == "tuned"
        )
    return model, torch.optim.AdamW(model.parameters(), lr=workloads.LEARNING_RATE, fused=True)


class StepPrinter:
    """On a GPU its times are the host's, which runs ahead by at most the device's queue."""

    def __init__(self) -> None:
        self.steps, self.printed_at = 0, 0.0
        self.lines: list[str] = []

    def __call__(self, **fields: object) -> None:
        self.steps, now = self.steps + 1, time.time()
        self.lines.append(json.dumps({"event": "step", "step": self.steps, "time": now, **fields}))
        if now > self.printed_at + PRINT_SECONDS:
            sys.stdout.write("\n".join([*self.lines, ""]))
            sys.stdout.flush()
            self.lines, self.printed_at = [], now


class Saver:
    def __init__(self, how: str, folder: Path) -> None:
        self.how, self.folder = how, folder
        self.under_way: Any = None

    def __call__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        if self.how == "torch.save":
            with (self.folder / "state.pt").open("wb") as file:
                torch.save(state, file)
                file.flush()
                os.fsync(file.fileno())
            return
        # It is slow to import.
        from torch.distributed.checkpoint.state_dict_saver import async_save

        warnings.filterwarnings("ignore", "Detected an existing checkpoint")
        if self.under_way is not None:
            self.under_way.result()
        self.under_way = async_save(state, checkpoint_id=self.folder / "state")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["stock", "tuned", "accumulating", "floor"])
    parser.add_argument("kind", choices=list(workloads.MICRO_BATCH))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--accumulate", type=int, default=1, help="micro-batches per rank and step")
    parser.add_argument("--save", nargs=3, metavar=("HOW", "FOLDER", "EVERY"))
    arguments = parser.parse_args()
    rank, size = int(os.environ["RANK"]), workloads.MICRO_BATCH[arguments.kind]
    device = CPU if arguments.device == "cpu" else torch.device("cuda", rank)
    if device != CPU:
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device == CPU else "nccl")
    model, optimizer = build(arguments.peer, arguments.kind, device)
    if arguments.peer == "stock":
        batches = textbook_batches(Samples(arguments.kind), size)
    else:
        batches = indexed_batches(
            Samples(arguments.kind, device), size, rank, dist.get_world_size()
        )
    save = Saver(arguments.save[0], Path(arguments.save[1])) if arguments.save else None
    print_step = StepPrinter()

    def backward() -> None:
        inputs, targets = next(batches)
        torch.autograd.backward(cross_entropy(model(inputs.to(device)), targets.to(device)))

    dist.barrier()  # The floor's processes must run at the same time too.
    for step in itertools.count(1):
        optimizer.zero_grad()
        for _ in range(arguments.accumulate - 1):
            with (
                model.no_sync()
                if isinstance(model, DistributedDataParallel)
                else contextlib.nullcontext()
            ):
                backward()
        backward()
        optimizer.step()
        if rank == 0:
            print_step()
        if save and step % int(arguments.save[2]) == 0:
            save(model, optimizer)


if __name__ == "__main__":
    main()
