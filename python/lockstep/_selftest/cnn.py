"""One small job, written for the built-in trainer, for a Run, for torchrun and for PyTorch alone.

All four start from the same weights and see the same micro-batches, so they must end alike.
"""

import argparse
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias, TypedDict

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import lockstep

from . import ddp, stacks
from .sandbox import Spec, module_command

STEPS = 6
_MICRO_BATCH, _MICRO_BATCHES = 32, 2
_SAMPLES, _SHAPE, _CLASSES = 2**17, (3, 8, 8), 10
# The gradients fill more than one bucket.
_CHANNELS, _HIDDEN = 16, (512, 512)
# With the usual eps, Adam would blow up the rounding errors of gradients near zero.
_LR, _EPS = 0.001, 0.01
# These are relative to a check's folder, so all checks share them.
_INPUTS, _TARGETS = "../inputs.npy", "../targets.npy"

Weights: TypeAlias = dict[str, Tensor]


class Trained(TypedDict):
    """Each step's loss, and the final weights."""

    losses: list[float]
    weights: Weights


class _Cnn(nn.Module):
    """A copy of the built-in cnn, with the same names and the same order of initialization."""

    def __init__(self) -> None:
        super().__init__()
        widths = (_CHANNELS * _SHAPE[1] * _SHAPE[2] // 4, *_HIDDEN)
        self.convs = nn.Sequential(nn.Conv2d(_SHAPE[0], _CHANNELS, 3, padding=1))
        self.conv_norms = nn.Sequential(nn.BatchNorm2d(_CHANNELS))
        self.hidden = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(widths))
        self.head = nn.Linear(widths[-1], _CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(self.conv_norms(self.convs(x)), 2).relu().flatten(1)
        for linear in self.hidden:
            x = linear(x).relu()
        scores: Tensor = self.head(x)
        return scores


class _Images(Dataset[tuple[Tensor, int]]):
    def __init__(self) -> None:
        self._inputs, self._targets = np.load(_INPUTS), np.load(_TARGETS)

    def __len__(self) -> int:
        return len(self._targets)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return torch.from_numpy(self._inputs[index]) / 255, int(self._targets[index])


def write_data(folder: Path) -> None:
    """Each class is a noisy pattern. Some labels are wrong, so the gradients never vanish."""
    if (folder / _TARGETS).exists():
        return
    random = np.random.default_rng(0)
    patterns = random.integers(0, 128, (_CLASSES, *_SHAPE), dtype=np.uint8)
    classes = random.integers(0, _CLASSES, _SAMPLES)
    noise = random.integers(0, 128, (_SAMPLES, *_SHAPE), dtype=np.uint8)
    np.save(folder / _INPUTS, patterns[classes] + noise)
    np.save(folder / _TARGETS, (classes + (random.random(_SAMPLES) < 0.2)) % _CLASSES)


def new_model() -> nn.Module:
    torch.default_generator.manual_seed(0)
    return _Cnn()


def builtin_job(steps: int = STEPS, *, reproducible: bool = False) -> Spec:
    return {
        "model": {"kind": "cnn", "channels": [_CHANNELS], "hidden": _HIDDEN, "batch_norm": True},
        "data": {"train": {"inputs": _INPUTS, "targets": _TARGETS}},
        "optimizer": {"kind": "adamw", "lr": _LR, "eps": _EPS},
        "global_batch": _MICRO_BATCHES * _MICRO_BATCH,
        "micro_batch": _MICRO_BATCH,
        "max_steps": steps,
        "reproducible": reproducible,
    }


def python_job(steps: int = STEPS, *, reproducible: bool = False, bf16: bool = False) -> Spec:
    flags = ["--reproducible"] * reproducible + ["--bf16"] * bf16
    return {"command": module_command("cnn", "run", "--steps", steps, *flags)}


def _set_up(device: torch.device) -> tuple[nn.Module, torch.optim.Optimizer]:
    model = new_model().to(device)
    return model, torch.optim.AdamW(model.parameters(), lr=_LR, eps=_EPS)


def _loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def _batches(rank: int, device: torch.device) -> Iterator[list[Tensor]]:
    images = _Images()
    sampler: DistributedSampler[int] = DistributedSampler(images, _MICRO_BATCHES, rank)
    for batch in itertools.islice(DataLoader(images, _MICRO_BATCH, sampler=sampler), STEPS):
        yield [tensor.to(device) for tensor in batch]


def _train_with_run(steps: int, *, reproducible: bool, bf16: bool) -> None:
    model, optimizer = _set_up(lockstep.device())
    run = lockstep.Run(
        model,
        optimizer,
        _Images(),
        global_batch=_MICRO_BATCHES * _MICRO_BATCH,
        micro_batch=_MICRO_BATCH,
        reproducible=reproducible,
        bf16=bf16,
    )
    for _ in run.steps(lambda batch: _loss(model, batch), max_steps=steps):
        optimizer.step()


def _train_with_ddp(device: torch.device) -> Trained:
    model, optimizer = _set_up(device)
    wrapped, losses = DistributedDataParallel(model), []
    for batch in _batches(dist.get_rank(), device):
        optimizer.zero_grad()
        loss = _loss(wrapped, batch)
        loss.backward()
        optimizer.step()
        dist.all_reduce(total := loss.detach())
        losses.append(total.item() / dist.get_world_size())
    return {"losses": losses, "weights": model.cpu().state_dict()}


def _train_plainly(device: torch.device, *, bf16: bool) -> Trained:
    model, optimizer = _set_up(device)
    losses = []
    for batches in zip(*(_batches(rank, device) for rank in range(_MICRO_BATCHES)), strict=True):
        optimizer.zero_grad()
        total, before = 0.0, [buffer.clone() for buffer in model.buffers()]
        # Each micro-batch starts from the step's BatchNorm statistics, and the step keeps those
        # of its first micro-batch, which therefore runs last.
        for batch in reversed(batches):
            for buffer, value in zip(model.buffers(), before, strict=True):
                buffer.copy_(value)
            with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
                loss = _loss(model, batch) / _MICRO_BATCHES
            loss.backward()
            total += loss.item()
        optimizer.step()
        losses.append(total)
    return {"losses": losses, "weights": model.cpu().state_dict()}


def _main() -> None:
    stacks.enable()
    parser = argparse.ArgumentParser()
    parser.add_argument("way", choices=["run", "ddp", "plain"])
    parser.add_argument("--steps", type=int)
    parser.add_argument("--device")
    parser.add_argument("--output")
    parser.add_argument("--reproducible", action="store_true")
    parser.add_argument("--bf16", action="store_true")
    options = parser.parse_args()
    if options.way == "run":
        _train_with_run(options.steps, reproducible=options.reproducible, bf16=options.bf16)
    elif options.way == "plain":
        torch.save(_train_plainly(torch.device(options.device), bf16=options.bf16), options.output)
    else:
        with ddp.process_group(options.device) as device:
            trained = _train_with_ddp(device)
            if dist.get_rank() == 0:
                torch.save(trained, options.output)


if __name__ == "__main__":
    _main()
