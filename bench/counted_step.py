"""Counts the operator calls and host waits of one step, for counts.py and the tests.

usage: counted_step.py lockstep|ddp|tuned-ddp MODEL MICRO_BATCHES [reproducible]

Each of two ranks computes that many micro-batches, and adds a line to counts.jsonl. MODEL is
resnet50, gpt2, or a number of small layers with buffers.

A step's own calls are all its top-level ATen calls, less those of the same passes in plain PyTorch.
The optimizer is left out. A host wait is a wait for the group, or the reading of a tensor's value.
"""

import collections
import contextlib
import copy
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import profiler

RANKS = 2
WAITS = ("lockstep::wait", "aten::item", "aten::is_nonzero", "aten::equal")

Batch = tuple[Tensor, Tensor]


def build(name: str) -> tuple[nn.Module, Batch]:
    """The counts do not depend on the batch's size, so it is tiny."""
    torch.manual_seed(0)
    labels = torch.tensor([0, 1])
    if name.isdigit():
        layers = (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(int(name)))
        return nn.Sequential(*layers), (torch.randn(2, 4), labels)
    from lockstep._selftest import models

    if name == "resnet50":
        return models.resnet50(), (torch.randn(2, 3, 32, 32), labels)
    return models.gpt2(), (labels.view(2, 1), labels)


def loss_of(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch[0]).flatten(1), batch[1])


def count(step: Callable[[], object]) -> collections.Counter[str]:
    with profiler.profile() as recording:
        step()

    def is_nested(event: Any) -> bool:  # noqa: ANN401
        parent = event.cpu_parent
        return parent is not None and (parent.name.startswith("aten::") or is_nested(parent))

    return collections.Counter(
        event.name
        for event in recording.function_events
        if (event.name.startswith("aten::") or event.name in WAITS) and not is_nested(event)
    )


def passes(model: nn.Module, batch: Batch, micro_batches: int) -> Callable[[], None]:
    def step() -> None:
        model.zero_grad()
        for left in reversed(range(micro_batches)):
            no_sync = getattr(model, "no_sync", None) if left else None
            with (no_sync or contextlib.nullcontext)():
                loss_of(model, batch).backward()

    return step


class Repeated:
    """A data set that gives one ready batch, so that loading calls no operator."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def __len__(self) -> int:
        return 1000

    def __getitem__(self, index: int) -> Batch:
        return self.batch


def lockstep_step(model: nn.Module, batch: Batch, micro_batches: int) -> Iterator[object]:
    """Its loss has a tensor for a weight and a metric, as a language model's does."""
    import lockstep

    weight = torch.tensor(3)

    def loss(batch: Batch) -> lockstep.Loss:
        value = loss_of(model, batch)
        return lockstep.Loss(value, weight=weight, metrics={"again": value})

    run = lockstep.Run(
        model,
        torch.optim.SGD(model.parameters()),
        Repeated(batch),
        global_batch=RANKS * micro_batches,
        micro_batch=1,
        collate_fn=lambda samples: samples[0],
        num_workers=0,
        reproducible="reproducible" in sys.argv,
    )
    yield from run.steps(loss, max_steps=3)


def main(contender: str, name: str, micro_batches: int) -> None:
    model, batch = build(name)
    plain = count(passes(copy.deepcopy(model), batch, micro_batches))
    if contender == "lockstep":
        steps = lockstep_step(model, batch, micro_batches)
        step: Callable[[], object] = steps.__next__
    else:
        torch.distributed.init_process_group("gloo")
        tuned = contender == "tuned-ddp"
        ddp = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=tuned)
        steps, step = iter(()), passes(ddp, batch, micro_batches)
    step()
    step()
    calls = count(step)
    waits = sum(calls[wait] - plain[wait] for wait in WAITS)
    operators = calls.total() - calls["lockstep::wait"] - plain.total()
    with Path("counts.jsonl").open("a") as results:
        print(json.dumps({"operators": operators, "waits": waits}), file=results)
    collections.deque(steps, maxlen=0)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
