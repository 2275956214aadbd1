"""Which steps count when a Python loop is left early, against plain PyTorch."""

import contextlib
import copy
import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness.programs import ROOT
from safetensors.torch import load_file
from test_python_loop import DATA, progress_bar, saved_steps, start
from torch import nn
from torch.utils.data import DataLoader

import lockstep


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_interpreter_tells_every_shape_of_loop_apart():
    subprocess.check_call([sys.executable, "-B", ROOT / "tests/python/test_interpreter.py"])


def failing(count):
    yield from range(count)
    raise OSError("a passing error")


def raise_in_zip(steps, update):
    for _ in zip(steps, failing(2), strict=False):
        update()


def raise_in_inner_for(steps, update):
    for _ in steps:
        update()
        for _ in failing(1):
            pass


def raise_in_islice(steps, update):
    for _ in itertools.islice(zip(failing(2), steps, strict=False), 9):
        update()


@pytest.mark.parametrize(
    ("leave", "wrap"),
    [
        *itertools.product([raise_in_zip, raise_in_inner_for], [iter, progress_bar]),
        (raise_in_islice, iter),
    ],
)
def test_exception_from_another_iterator_saves_nothing(leave, wrap):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run, loss = start(model, optimizer=optimizer)
    with pytest.raises(OSError, match="passing"):
        leave(Wrapped(wrap, run.steps(loss, max_steps=9)), optimizer.step)
    assert saved_steps() == []


class Wrapped:
    """Like tqdm, it leaves the iterator to the `for` statement."""

    def __init__(self, wrap, items):
        self.wrap, self.items = wrap, items

    def __iter__(self):
        return iter(self.wrap(self.items))


def test_exception_that_is_caught_while_the_iterator_is_held_saves_nothing():
    run, loss = start()

    def train():
        for epoch in run.epochs(2):
            numbered = enumerate(epoch.steps(loss))
            with contextlib.suppress(OSError):
                for _ in numbered:
                    raise OSError

    with pytest.raises(lockstep.Error, match=r"run\.stop\(\)"):
        train()
    assert saved_steps() == []


def test_body_that_catches_the_refusal_of_a_second_loop_cannot_go_on():
    run, loss = start()

    def train():
        for epoch in run.epochs(2):
            for _ in epoch.steps(loss):
                with contextlib.suppress(lockstep.Error):
                    next(iter(epoch.steps(loss)))

    with pytest.raises(lockstep.Error, match="cannot go on after an exception"):
        train()
    assert saved_steps() == []


def end_by_zip(run, loss, update):
    for _ in zip(run.steps(loss, max_steps=9), range(2), strict=False):
        update()


def end_by_zip_with_the_steps_last(run, loss, update):
    for _ in zip(range(2), run.steps(loss, max_steps=9), strict=False):
        update()


def end_by_takewhile(run, loss, update):
    for _ in itertools.takewhile(lambda step: step.number < 3, run.steps(loss, max_steps=9)):
        update()


def end_by_break_before_the_update(run, loss, update):
    for epoch in run.epochs(3):
        for step in progress_bar(epoch.steps(loss)):
            if step.number > 2:
                break
            update()


def end_by_break_after_the_update(run, loss, update):
    for step in run.steps(loss, max_steps=9):
        update()
        if step.number == 2:
            break


def end_by_stop(run, loss, update):
    numbered = enumerate(run.steps(loss, max_steps=9), 1)
    for number, _ in numbered:
        if number == 2:
            run.stop()
        update()


def by_optimizer(_, optimizer):
    return optimizer.step


def by_compiled_optimizer(_, optimizer):
    return torch.compile(lambda: optimizer.step(), backend="eager")


def by_hand(model, _):
    @torch.no_grad()
    def update():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad

    return update


ENDINGS = [
    end_by_zip,
    end_by_zip_with_the_steps_last,
    end_by_takewhile,
    end_by_break_before_the_update,
    end_by_break_after_the_update,
    end_by_stop,
]


@pytest.mark.parametrize(
    ("end", "updater"),
    [
        *itertools.product(ENDINGS, [by_optimizer, by_hand]),
        pytest.param(end_by_zip, by_compiled_optimizer, marks=pytest.mark.slow),
        pytest.param(end_by_break_after_the_update, by_compiled_optimizer, marks=pytest.mark.slow),
    ],
)
def test_final_checkpoint_has_exactly_the_steps_that_were_applied(end, updater):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))
    twin = copy.deepcopy(model)
    theirs = torch.optim.SGD(twin.parameters(), 0.1)
    for x, y in itertools.islice(DataLoader(DATA, 8), 2):
        theirs.zero_grad()
        F.mse_loss(twin(x), y).backward()
        theirs.step()

    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=updater is by_optimizer)
    run, loss = start(model, optimizer=optimizer, micro_batch=8, shuffle=False)
    end(run, loss, updater(model, optimizer))
    assert saved_steps() == [2]
    (saved,) = Path().rglob("model.safetensors")
    torch.testing.assert_close(load_file(saved), dict(twin.state_dict()))


@pytest.mark.parametrize(("length", "last_step"), [(3, 6), (2, 2)])
def test_zip_ends_the_job_with_a_warning_only_if_it_is_shorter_than_the_epoch(
    length, last_step, capfd
):
    run, loss = start()
    for epoch in run.epochs(2):
        for _ in zip(range(length), epoch.steps(loss), strict=False):
            pass
    assert saved_steps() == [last_step]
    assert ("has run out" in capfd.readouterr().err) == (length == 2)


@pytest.mark.parametrize("updates", [False, True])
def test_first_step_counts_if_its_body_has_written_through_data(updates):
    model = nn.Linear(4, 1)
    run, loss = start(model)
    for _ in run.steps(loss, max_steps=9):
        model.bias.data -= updates * model.bias.grad
        break
    assert saved_steps() == [int(updates)]


@pytest.mark.parametrize(
    ("place", "expected", "last_step"),
    [
        ("step 2", ["before 0", "step 1", "step 2", "after 0"], 2),
        ("after 0", ["before 0", "step 1", "step 2", "step 3", "after 0"], 3),
        (
            "before 1",
            ["before 0", "step 1", "step 2", "step 3", "after 0", "before 1", "after 1"],
            3,
        ),
    ],
)
def test_stop_lets_the_code_run_on_but_gives_no_more_steps(place, expected, last_step):
    run, loss = start()
    visited = []

    def visit(here):
        visited.append(here)
        if here == place:
            run.stop()

    for epoch in run.epochs(3):
        visit(f"before {epoch.number}")
        for step in epoch.steps(loss):
            visit(f"step {step.number}")
        visit(f"after {epoch.number}")
    assert (visited, saved_steps(), run.is_leader) == (expected, [last_step], True)
