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


def _steps(program):
    """Yields the micro-batches of each of an epoch's steps."""
    plan, indices = program.plan, torch.arange(len(program.data))
    count = plan.micro_batches
    if len(plan.shards) > 1:
        shards = indices.split(plan.shards)
        lanes = [torch.cat(shards[lane::count]) for lane in range(count)]
    else:
        lanes = [indices[lane::count] for lane in range(count)]
    for begin in range(0, max(map(len, lanes)), plan.micro_batch):
        yield [
            program.data[lane[begin:][: plan.micro_batch]] for lane in lanes if len(lane) > begin
        ]


def _backward(program, loss_function, micro_batches):
    """Leaves the pass's gradient in .grad, and returns whether it has any weight."""
    model = program.model
    start, sums, total = _tensors(model), {}, 0
    for rank, micro_batch in enumerate(micro_batches):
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


def _backward_through_features(program, micro_batches):
    """Does the same by one backward pass, through the graphs of all micro-batches."""
    model, parts = program.model, []
    start = _tensors(model)
    for micro_batch in reversed(micro_batches):
        _put(start)
        parts.insert(0, program.features(micro_batch))
    # The step has the first sample of each micro-batch, then the second of each, and so on.
    places = torch.cat([torch.arange(len(x)) for x, *_ in micro_batches]).argsort(stable=True)
    whole = {name: torch.cat([part[name] for part in parts])[places] for name in parts[0]}
    loss, weight = program.global_loss(whole)
    if weight == 0:
        _put(start)
        return False
    model.zero_grad()
    program.scaler.scale(loss).backward()
    return True


def _step(program, micro_batches):
    for _ in range(program.plan.earlier_passes):
        _backward(program, program.critic_loss, micro_batches)
        program.update()
    if (
        _backward_through_features(program, micro_batches)
        if program.plan.features
        else _backward(program, program.loss, micro_batches)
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
        for micro_batches in _steps(program):
            _step(program, micro_batches)
        program.after_epoch(epoch)
    return program.result()


@_in_float64()
def lacks_weight(plan):
    """Says whether no sample has any, so that every step is skipped and the job must fail."""
    program = Program(plan)
    return program.loss(program.data.tensors)[1] == 0
