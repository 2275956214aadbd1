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


def _micro_batches(program, batch):
    ranks = program.plan.micro_batches
    return [[tensor[rank::ranks] for tensor in batch] for rank in range(ranks)]


def _backward(program, loss_function, batch):
    """Leaves the pass's gradient in .grad, and returns whether it has any weight."""
    model = program.model
    start, sums, total = _tensors(model), {}, 0
    for rank, micro_batch in enumerate(_micro_batches(program, batch)):
        model.zero_grad()
        loss, weight = loss_function(micro_batch)
        weight = len(micro_batch[0]) if weight is None else int(weight)
        program.scaler.scale(loss).backward()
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
        return False
    _put(of_rank_0)
    for parameter, gradient in sums.items():
        parameter.grad = gradient / total
    return True


def _backward_through_features(program, batch):
    """Does the same by one backward pass, through the graphs of all micro-batches."""
    model, parts = program.model, []
    start = _tensors(model)
    for micro_batch in reversed(_micro_batches(program, batch)):
        _put(start)
        parts.insert(0, program.features(micro_batch))
    places = torch.cat(
        [own for (own,) in _micro_batches(program, [torch.arange(len(batch[0]))])]
    ).argsort()
    whole = {name: torch.cat([part[name] for part in parts])[places] for name in parts[0]}
    loss, weight = program.global_loss(whole)
    if weight == 0:
        _put(start)
        return False
    model.zero_grad()
    program.scaler.scale(loss).backward()
    return True


def _step(program, batch):
    for _ in range(program.plan.earlier_passes):
        _backward(program, program.critic_loss, batch)
        program.update()
    if (
        _backward_through_features(program, batch)
        if program.plan.features
        else _backward(program, program.loss, batch)
    ):
        program.body()
    program.model.zero_grad()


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
