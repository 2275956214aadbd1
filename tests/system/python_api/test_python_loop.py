"""The Python module in a plain process, where it is its job's only trainer."""

import collections
import copy
import dataclasses
import itertools
import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import lockstep
from lockstep._data.device_feed import DeviceFeed

POINTS = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(POINTS, POINTS.sum(1, keepdim=True))


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start(model=None, data=DATA, optimizer=None, **options):
    """Returns a Run, and a loss function for it."""
    model = model or nn.Linear(4, 1)
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    options = {"global_batch": 8, "micro_batch": 4, "num_workers": 0} | options
    return lockstep.Run(model, optimizer, data, **options), lambda batch: F.mse_loss(
        model(batch[0]), batch[1]
    )


def saved_steps():
    return sorted(json.loads(path.read_text())["step"] for path in Path().rglob("manifest.json"))


class Shared(nn.Module):
    """Its middle layer fills a bucket, and gets two gradients in a reentrant pass."""

    def __init__(self, reentrant):
        super().__init__()
        self.first, self.middle, self.last = (
            nn.Linear(4, 600),
            nn.Linear(600, 600),
            nn.Linear(600, 1),
        )
        self.reentrant = reentrant

    def forward(self, x):
        x = self.first(x)
        for _ in range(2):
            x = checkpoint(self.middle, x, use_reentrant=self.reentrant).tanh()
        return self.last(x)


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 1, dtype=torch.complex64))
        self.bias = nn.Parameter(torch.randn(1, dtype=torch.float64))

    def forward(self, x):
        return (x.to(torch.complex64) @ self.weight).abs() + self.bias.float()


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 1, sparse=True)

    def forward(self, x):
        return self.table((x.abs() * 10).long()).sum(1)


@pytest.mark.parametrize(
    ("make", "optimizer"),
    [
        (lambda: Shared(reentrant=True), torch.optim.SGD),
        (lambda: Shared(reentrant=False), torch.optim.SGD),
        (Complex, torch.optim.Adam),
        (Sparse, torch.optim.SparseAdam),
    ],
)
def test_unusual_model_trains_as_in_plain_pytorch(make, optimizer):
    model = make()
    twin = copy.deepcopy(model)
    ours, theirs = (optimizer(each.parameters(), lr=0.001) for each in (model, twin))
    run, loss = start(model, optimizer=ours, shuffle=False)
    for step, (x, y) in zip(run.steps(loss, max_steps=3), DataLoader(DATA, 8), strict=True):
        ours.step()
        theirs.zero_grad()
        expected = F.mse_loss(twin(x), y)
        expected.backward()
        theirs.step()
        assert (step.loss, step.weight) == (pytest.approx(expected.item(), rel=1e-4), 8)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_loss_functions_own_calls_reach_only_its_micro_batch(dtype, request):
    torch.set_default_dtype(dtype)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    model = nn.Linear(4, 1)
    x, y = (tensor[:8].to(dtype) for tensor in DATA.tensors)
    expected = torch.autograd.grad(F.mse_loss(model(x), y), model.weight)[0]
    run, loss = start(model, TensorDataset(x, y))

    def meddle(batch):
        loss(batch).backward()
        model.zero_grad(set_to_none=False)
        loss(batch).backward()
        return loss(batch)

    for _ in run.steps(meddle, max_steps=1):
        torch.testing.assert_close(model.weight.grad, 2 * expected)


def test_compiled_loss_may_be_for_training_only():
    model = nn.Linear(4, 1)
    run, _ = start(model)
    loss = torch.compile(lambda b: model(b[0]).sum() if model.training else None, backend="eager")
    assert [step.number for step in run.steps(loss, max_steps=2)] == [1, 2]


def test_bf16_runs_the_loss_under_autocast_and_nothing_else():
    model, types = nn.Linear(4, 1), set()
    model.register_forward_hook(lambda *call: types.add(call[2].dtype))
    run, loss = start(model, bf16=True)
    for _ in run.steps(loss, max_steps=1):
        assert not torch.is_autocast_enabled("cpu")
        assert model.weight.grad.dtype == torch.float32
    assert types == {torch.bfloat16}


def test_buffer_that_forward_replaces_advances_once_per_step():
    model = nn.Linear(4, 1)
    model.register_buffer("calls", torch.zeros(()))
    model.register_forward_hook(lambda *_: setattr(model, "calls", model.calls + 1))
    run, loss = start(model)
    for step in run.steps(loss, max_steps=4):
        run.evaluate(DATA, loss)
        assert model.calls == step.number


def test_parameter_gets_gradients_from_when_it_is_unfrozen():
    model = nn.Linear(4, 1)
    model.bias.requires_grad_(False)
    run, loss = start(model)
    seen = []
    for step in run.steps(loss, max_steps=4):
        seen.append(model.bias.grad is not None)
        model.bias.requires_grad_(step.number in (1, 2))
    assert seen == [False, True, True, False]


class Draws:
    """Each sample is its index, a draw from each generator, and the process that loaded it."""

    def __init__(self, size=24):
        self.size, self.offset = size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return (
            index + self.offset,
            random.random(),
            np.random.rand(),
            torch.rand(()).item(),
            os.getpid(),
        )


def load(data, epochs=2, before_steps=lambda _: None, **options):
    """The samples of each step, sorted."""
    model, batches, steps = nn.Linear(1, 1), [], []
    run, _ = start(model, data, collate_fn=list, **options)

    def loss(batch):
        batches.extend([batch] if model.training else [])
        return model.weight.sum()

    for epoch in run.epochs(epochs, max_steps=6):
        before_steps(epoch)
        for _ in epoch.steps(loss):
            # The very first batch was the warm-up's.
            steps.append(sorted(itertools.chain(*batches[not steps :])))
            batches.clear()
    return steps


def test_augmentation_follows_the_sample_and_the_step_alone():
    here = load(Subset(Draws(), range(24)))
    elsewhere = load(Draws(), micro_batch=2, num_workers=2)
    assert [[s[:4] for s in step] for step in here] == [[s[:4] for s in step] for step in elsewhere]
    draws = [draw for step in here for sample in step for draw in sample[1:4]]
    assert len(set(draws)) == 3 * 48
    assert os.getpid() not in {sample[4] for step in elsewhere for sample in step}


def test_workers_see_what_the_code_before_an_epoch_did_to_the_data():
    data = Draws()
    steps = load(
        data, before_steps=lambda epoch: setattr(data, "offset", 100 * epoch.number), num_workers=1
    )
    assert [{sample[0] // 100 for sample in step} for step in steps] == [{0}] * 3 + [{1}] * 3


def test_users_order_needs_no_permutation_and_ignores_the_cut():
    size, calls = 10**15, []

    def order(epoch, positions):
        calls.append((epoch, positions.tolist()))
        return np.random.randint(size, size=len(positions))

    def indices(**options):
        return [[s[0] for s in step] for step in load(Draws(size), order=order, **options)]

    first = indices(epoch_size=20)
    assert [len(step) for step in first] == [8, 8, 4] * 2
    assert calls[-1] == (1, [16, 17, 18, 19])
    assert len(set(itertools.chain(*first))) == 40
    assert indices(epoch_size=20, micro_batch=2) == first
    assert indices()[:2] == first[:2]
    assert indices(seed=1)[0] != first[0]


def test_evaluation_gathers_predictions_and_leaves_modes_and_generators_alone():
    model = nn.Sequential(nn.Dropout(), nn.Linear(4, 1).eval())
    run, _ = start(model)

    def loss(batch):
        out = model(batch[0])
        return lockstep.Loss(
            F.mse_loss(out, batch[1]), metrics={"one": 1}, predictions={"out": out}
        )

    def draws(between):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        between()
        return Draws()[0]

    scores = run.evaluate(DATA, loss, batch_size=5)
    expected = model[1](POINTS).detach()
    torch.testing.assert_close(scores.predictions, {"out": expected})
    assert scores == {"loss": pytest.approx(F.mse_loss(expected, DATA.tensors[1]).item()), "one": 1}
    assert [module.training for module in model] == [True, False]
    assert draws(lambda: run.evaluate(DATA, loss)) == draws(lambda: None)


def progress_bar(steps):
    try:
        for step in steps:  # noqa: UP028
            yield step
    finally:
        pass


def leave_by_break(run, loss, wrap):
    for step in wrap(run.steps(loss, max_steps=9)):
        if step.number == 2:
            break


def leave_by_return(run, loss, wrap):
    for epoch in run.epochs(3):
        for step in wrap(epoch.steps(loss)):
            if step.number == 2:
                return


def leave_while_holding_the_iterator(run, loss, wrap):
    for epoch in run.epochs(3):
        steps = iter(wrap(epoch.steps(loss)))
        next(steps), next(steps)


def leave_by_islice(run, loss, wrap):
    for _ in itertools.islice(wrap(run.steps(loss, max_steps=9)), 2):
        pass


@pytest.mark.parametrize("wrap", [lambda steps: steps, progress_bar])
@pytest.mark.parametrize(
    "leave", [leave_by_break, leave_by_return, leave_while_holding_the_iterator, leave_by_islice]
)
def test_leaving_the_loop_saves_at_once(leave, wrap):
    run, loss = start()
    leave(run, loss, wrap)
    assert saved_steps() == [2]


@pytest.mark.parametrize("wrap", [lambda steps: steps, progress_bar])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, SystemExit])
def test_exception_saves_nothing(wrap, error):
    run, loss = start()

    def train():
        for epoch in wrap(run.epochs(3)):
            for step in wrap(epoch.steps(loss)):
                yield step
                raise error

    def drive():
        for _ in train():
            pass

    with pytest.raises(error):
        drive()
    assert saved_steps() == []


def test_exception_in_backward_or_loading_keeps_its_type():
    def fail(*_):
        raise LookupError("mine")

    model = nn.Linear(4, 1)
    run, loss = start(model, collate_fn=fail, num_workers=1)
    with pytest.raises(LookupError, match="mine"):
        list(run.steps(loss, max_steps=1))
    model.weight.register_hook(fail)
    run, loss = start(model)
    with pytest.raises(LookupError, match="mine"):
        list(run.steps(loss, max_steps=1))


class Stream(IterableDataset):
    def __iter__(self):
        yield 0


def with_optimizer(make):
    model = nn.Linear(4, 1)
    return start(model, optimizer=make(list(model.parameters())))


def train(loss=None, body=lambda run: None, **options):
    run, usual = start(**options)
    for _ in run.steps(loss or usual, max_steps=2):
        body(run)
    return run


def with_scaler():
    scaler = torch.amp.GradScaler("cpu")
    train(body=lambda _: scaler.update())


def with_growing_data():
    data = Draws()
    load(data, before_steps=lambda epoch: setattr(data, "size", 24 + epoch.number))


def without_steps():
    list(start()[0].epochs(2))


def predict(make):
    run, loss = start()
    run.evaluate(DATA, lambda b: lockstep.Loss(loss(b), predictions={"p": make(b)}), batch_size=5)


@pytest.mark.parametrize(
    ("attempt", "complaint"),
    [
        (lambda: start(data=Stream()), "IterableDataset"),
        (lambda: start(data=DataLoader(DATA)), "DataLoader"),
        (lambda: start(data=[]), "empty"),
        (lambda: start(nn.SyncBatchNorm(4)), "SyncBatchNorm"),
        (lambda: start(nn.DataParallel(nn.Linear(4, 1))), "DataParallel"),
        (lambda: start(nn.LazyLinear(1)), "lazy"),
        (lambda: start(nn.Linear(4, 1, device="meta")), "on meta"),
        (lambda: with_optimizer(torch.optim.LBFGS), "LBFGS needs a closure"),
        (lambda: with_optimizer(lambda p: torch.optim.SGD([*p, torch.zeros(7)])), r"shape \[7\]"),
        (with_scaler, "GradScaler is not part of the state"),
        (without_steps, "every epoch must run"),
        (lambda: start(micro_batch=3), "does not divide"),
        (lambda: start(global_batch=8.0), "global_batch is 8.0"),
        (lambda: start(epoch_size=5), "needs an order"),
        (lambda: start(state={"best": 0.5}), "run.values"),
        (lambda: start(state={"model": nn.Linear(1, 1)}), "unused name"),
        (lambda: start()[0].is_leader, "no leader before"),
        (lambda: train(order=lambda _, positions: positions + 20), "index 24"),
        (lambda: train(order=lambda _, positions: positions[1:]), "7 indices for 8"),
        (lambda: train(order=lambda _, positions: positions / 2), "whole number"),
        (lambda: train(lambda batch: batch[1].sum()), "do not detach"),
        (with_growing_data, "from 24 to 25"),
        (lambda: train(lambda batch: 0.5), "gave a float"),
        (lambda: train(lambda batch: batch[1]), "must be a scalar"),
        (
            lambda: train(body=lambda run: run.values.update(at=[Path()])),
            r"values\['at'\]\[0\] is a PosixPath",
        ),
        (lambda: train(body=lambda run: run.log(text="high")), "text is a str"),
        (lambda: train(body=lambda run: run.save("a/b")), "cannot be tagged"),
        (lambda: train(body=lambda run: run.save(files={"../up": b""})), "relative name"),
        (
            lambda: train(body=lambda run: run.save(files={"model.safetensors": b""})),
            "to the model",
        ),
        (lambda: train(body=lambda run: run.save(files={"a": b"", "a/b": b""})), "its folder"),
        (lambda: train().save(), "too late"),
        (lambda: predict(lambda batch: batch[0].T), "cannot be joined"),
        (lambda: predict(lambda _: torch.zeros(9_000_000)), "at most 32 MiB"),
    ],
)
def test_what_cannot_work_is_refused_by_name(attempt, complaint):
    with pytest.raises(lockstep.Error, match=complaint):
        attempt()


def test_every_tensor_of_a_batch_reaches_the_device():
    @dataclasses.dataclass(frozen=True)
    class Frame:
        pixels: torch.Tensor

    pair = collections.namedtuple("Pair", "left right")
    batch = collections.UserDict(a=[POINTS, "text"], b=pair(POINTS, (Frame(POINTS),)))
    moved, _ = next(DeviceFeed(iter([(batch, 1)]), torch.device("meta"), loads_ahead=False))
    assert (type(moved), moved["a"][1]) == (collections.UserDict, "text")
    assert all(t.is_meta for t in (moved["a"][0], moved["b"].left, moved["b"].right[0].pixels))


def test_batch_with_a_to_of_its_own_is_asked_not_to_block_if_it_can():
    class Plain:
        def to(self, device):
            return device.type

    class Encoding:
        def to(self, device, *, non_blocking=False):
            return device.type, non_blocking

    feed = DeviceFeed(iter([([Plain(), Encoding()], 1)]), torch.device("meta"), False)
    assert next(feed) == (["meta", ("meta", True)], 1)


@pytest.mark.parametrize("loads_ahead", [False, True])
def test_prefetching_changes_neither_the_batches_nor_when_an_error_shows(loads_ahead):
    taken = []

    def batches():
        for number in (1, 2):
            taken.append(number)
            yield number, 1
        raise OSError("the disk is gone")

    feed = DeviceFeed(batches(), torch.device("cpu"), loads_ahead)
    for number in (1, 2):
        feed.prefetch()
        assert (number in taken) == loads_ahead
        assert next(feed) == (number, 1)
    feed.prefetch()
    with pytest.raises(OSError, match="disk"):
        next(feed)


def test_data_on_a_device_is_loaded_in_the_trainer():
    data = Subset(TensorDataset(POINTS.to("meta")), range(8))
    model = nn.Linear(4, 1)
    run, _ = start(model, data, num_workers=None, collate_fn=lambda _: os.getpid())
    loaders = set()

    def loss(pid):
        loaders.add(pid)
        return model(POINTS).sum()

    assert len(list(run.steps(loss, max_steps=2))) == 2
    assert loaders == {os.getpid()}


def test_data_that_reaches_for_the_gpu_in_a_fork_is_told_the_way_out():
    def collate(_):
        # This makes PyTorch act as in a process that was forked after CUDA had started.
        torch.cuda._is_in_bad_fork = lambda: True
        torch.cuda.init()

    run, loss = start(num_workers=1, collate_fn=collate)
    with pytest.raises(lockstep.Error, match="pass num_workers=0"):
        list(run.steps(loss, max_steps=1))
