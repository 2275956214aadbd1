"""Times a step of ResNet-50 or GPT-2 under Lockstep, DDP or PyTorch alone.

Every contender trains on one micro-batch that lies on its device, so none waits for data.
"""

import argparse
import itertools
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import lockstep

from . import ddp, models, stacks

_WARM_UP_STEPS = 8
# Two trainers that share a GPU reduce over sockets, and their steps are long.
_TIMED_STEPS = {1: 100, 2: 20}
_ROOMY_GPU_BYTES = 40 << 30


class _Workload:
    """A model and its optimizer. It is also the data set, and always returns one micro-batch."""

    def __init__(self, name: str, device: torch.device, *, fused: bool = True) -> None:
        torch.manual_seed(0)
        torch.backends.cudnn.benchmark = True
        self.device = device
        self.micro_batch = {"resnet50": 128, "gpt2": 8}[name]
        full_size = device.type == "cuda"
        gpu = torch.cuda.get_device_properties(device) if full_size else None
        self.bf16 = gpu is not None and gpu.major >= 8
        if gpu is None or gpu.total_memory < _ROOMY_GPU_BYTES:
            self.micro_batch //= 4
        with device:
            build = _resnet50 if name == "resnet50" else _gpt2
            self.model, self.batch = build(self.micro_batch, full_size=full_size)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=fused or None)

    def __len__(self) -> int:
        return 2**22

    def __getitem__(self, index: int) -> Sequence[Tensor]:
        return [tensor[index % self.micro_batch] for tensor in self.batch]

    def __getitems__(self, indices: list[int]) -> Sequence[Tensor]:
        return self.batch

    def loss(self, batch: Sequence[Tensor]) -> Tensor:
        return F.cross_entropy(self.model(batch[0]).flatten(0, -2), batch[1].flatten())

    def steps(self) -> Iterator[None]:
        """Runs the plain PyTorch loop. It never reads the loss, so the host runs ahead freely."""
        while True:
            self.optimizer.zero_grad()
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
                loss = self.loss(self.batch)
            loss.backward()
            self.optimizer.step()
            yield


def _resnet50(samples: int, *, full_size: bool) -> tuple[nn.Module, Sequence[Tensor]]:
    model = models.resnet50() if full_size else models.resnet50(blocks=(1, 1, 1, 1), width=8)
    side = 224 if full_size else 32
    images = torch.randn(samples, 3, side, side).contiguous(memory_format=torch.channels_last)
    return model.to(memory_format=torch.channels_last), (images, torch.randint(1000, (samples,)))


def _gpt2(samples: int, *, full_size: bool) -> tuple[nn.Module, Sequence[Tensor]]:
    model = models.gpt2() if full_size else models.gpt2(layers=2, width=96, vocabulary=1024)
    tokens = torch.randint(1024, (2, samples, 1024 if full_size else 64))
    return model, tokens.unbind()


def _milliseconds(steps: Iterator[None], device: torch.device, trainers: int) -> float:
    """Returns the mean time of a step after the warm-up."""

    def clock_after(count: int) -> float:
        for _ in itertools.islice(steps, count):
            pass
        torch.get_device_module(device).synchronize()
        return time.perf_counter()

    began = clock_after(_WARM_UP_STEPS)
    return 1000 * (clock_after(_TIMED_STEPS[trainers]) - began) / _TIMED_STEPS[trainers]


def _time_ddp(name: str, device: torch.device, *, tuned: bool) -> float:
    workload = _Workload(name, device, fused=tuned)
    workload.model = DistributedDataParallel(
        workload.model, gradient_as_bucket_view=tuned, static_graph=tuned
    )
    return _milliseconds(workload.steps(), device, dist.get_world_size())


def _train(name: str, trainers: int, *, timed: bool) -> None:
    """Trains until the process is ended. If `timed`, it first measures and logs the step times."""
    device, times = lockstep.device(), {}
    if timed and trainers == 1:
        # In one process, both contenders get the kernels that cuDNN has picked.
        times["plain"] = _milliseconds(_Workload(name, device).steps(), device, 1)
    workload = _Workload(name, device)
    run = lockstep.Run(
        workload.model,
        workload.optimizer,
        workload,
        global_batch=trainers * workload.micro_batch,
        micro_batch=workload.micro_batch,
        shuffle=False,
        collate_fn=lambda batch: batch,
        num_workers=0,
        bf16=workload.bf16,
    )

    def loop() -> Iterator[None]:
        for _ in run.steps(workload.loss, max_steps=10**9):
            workload.optimizer.step()
            yield

    steps = loop()
    if timed:
        times["lockstep"] = _milliseconds(steps, device, trainers)
        run.log(**times, micro_batch=workload.micro_batch, bf16=workload.bf16)
    for _ in steps:
        pass


def _main() -> None:
    stacks.enable()
    parser = argparse.ArgumentParser()
    parser.add_argument("way", choices=["run", "ddp"])
    parser.add_argument("model", choices=["resnet50", "gpt2"])
    parser.add_argument("--trainers", type=int)
    parser.add_argument("--timed", action="store_true")
    parser.add_argument("--device")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    if options.way == "run":
        _train(options.model, options.trainers, timed=options.timed)
        return
    with ddp.process_group(options.device) as device:
        times = {
            "stock": _time_ddp(options.model, device, tuned=False),
            "tuned": _time_ddp(options.model, device, tuned=True),
        }
        if dist.get_rank() == 0:
            options.output.write_text(json.dumps(times))


if __name__ == "__main__":
    _main()
