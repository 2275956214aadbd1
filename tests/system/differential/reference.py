"""Trains a program in plain PyTorch, with the arithmetic of DDP on one rank per micro-batch."""

import contextlib

import torch

from .program import Program


def _tensors(model):
    """Copies of all that a forward pass may write to, by module and name."""
    return {
        (module, name): None if tensor is None else tensor.detach().clone()
        for module in model.modules()
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
    }


def _put(tensors):
    for (module, name), tensor in tensors.items():
        if name in module._buffers:
            module._buffers[name] = None if tensor is None else tensor.clone()
        elif tensor is not None:
            module._parameters[name].data.copy_(tensor)


def _step(program, batch):
    model, ranks = program.model, program.plan.micro_batches
    start, sums, total = _tensors(model), {}, 0
    for rank in range(ranks):
        micro_batch = [tensor[rank::ranks] for tensor in batch]
        model.zero_grad()
        loss, weight = program.loss(micro_batch)
        weight = len(micro_batch[0]) if weight is None else int(weight)
        loss.backward()
        for parameter in model.parameters():
            if parameter.grad is not None and weight > 0:
                term = parameter.grad * weight
                sums[parameter] = sums[parameter] + term if parameter in sums else term
        total += weight
        if rank == 0:
            of_rank_0 = _tensors(model)
        _put(start)
    model.zero_grad()
    if total == 0:
        return
    _put(of_rank_0)
    for parameter, gradient in sums.items():
        parameter.grad = gradient / total
    program.body()
    model.zero_grad()


@contextlib.contextmanager
def _in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@_in_float64()
def train(plan):
    program = Program(plan)
    for epoch in range(plan.epochs):
        for batch in zip(*(t.split(plan.global_batch) for t in program.data.tensors), strict=True):
            _step(program, batch)
        program.after_epoch(epoch)
    return program.result()


@_in_float64()
def lacks_weight(plan):
    """Says whether no sample has any, so that every step is skipped and the job must fail."""
    program = Program(plan)
    return program.loss(program.data.tensors)[1] == 0
