"""What the Python module notices about a script's data, order, state and threads."""

import copy
import json
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from test_python_loop import DATA, start
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import RandomSampler, get_worker_info

import lockstep
from lockstep._checks import data_consistency


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def warnings(capfd):
    return lambda: [line for line in capfd.readouterr().err.splitlines() if "warning" in line]


class Noise:
    """Each sample is what `draw` gives."""

    generator = None

    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 8

    def __getitem__(self, _):
        return self.draw(self)


def from_worker_seed(data):
    data.generator = data.generator or np.random.default_rng(get_worker_info().seed)
    return data.generator.random()


def from_own_generator(data):
    return data.generator.random()


def seed_worker(number):
    info = get_worker_info()
    assert number == info.id
    info.dataset.generator = random.Random(info.seed)


def draws(data, **options):
    model, seen = nn.Linear(1, 1), []
    run, _ = start(model, data, **options)

    def loss(batch):
        seen.extend(batch.tolist())
        return model.weight.sum()

    for epoch in run.epochs(2):
        list(epoch.steps(loss))
    return seen[-16:]


@pytest.mark.parametrize(
    ("draw", "options"),
    [(from_worker_seed, {}), (from_own_generator, {"worker_init_fn": seed_worker})],
)
def test_workers_have_other_seeds_in_every_epoch(draw, options):
    first, again = (draws(Noise(draw), num_workers=1, **options) for _ in range(2))
    assert (len(set(first)), again) == (16, first)


@pytest.fixture
def _kernels_kept():
    """A reproducible Run changes these for the whole process."""
    threads = torch.get_num_threads()
    yield
    torch.use_deterministic_algorithms(False)
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("_kernels_kept")
def test_reproducible_job_is_exact_or_says_that_it_cannot_be(warnings):
    afresh = Noise(lambda _: random.Random(get_worker_info().seed).random())
    one, two = (draws(afresh, num_workers=count, reproducible=True) for count in (1, 2))
    assert (one, len(set(one)), warnings()) == (two, 16, [])

    stream = Noise(from_own_generator)
    stream.generator = random.Random(0)
    for count in (0, 2):
        run, _ = start(data=stream, num_workers=count, reproducible=True)
        for _ in run.epochs(1):
            run.stop()
        (warning,) = warnings()
        assert "cannot be reproducible" in warning


def test_data_may_differ_in_rounding_but_not_in_its_samples_or_their_order():
    images = torch.rand(8, 3, 64, 64, generator=torch.Generator().manual_seed(0))

    def fingerprint(pixels, permutation):
        run, _ = start(data=[{"pixels": image} for image in pixels])
        return data_consistency.probe(
            run._loader,
            lambda _, positions: permutation[positions],
            global_batch=8,
            epoch_size=8,
            reproducible=True,
            warn=pytest.fail,
        )

    def difference(pixels, permutation):
        return data_consistency.describe_difference(fingerprint(pixels, permutation), usual)

    usual = fingerprint(images, torch.arange(8))
    assert difference(images.nextafter(torch.ones(())), torch.arange(8)) is None
    assert "batch['pixels']" in difference(images.flip(0), torch.arange(8))
    assert "the order" in difference(images, torch.arange(8).flip(0))


def resampling(sampler):
    return lambda _, positions: torch.tensor(list(sampler))[positions]


def seeded_by_epoch(epoch, positions):
    return torch.randperm(24, generator=torch.Generator().manual_seed(epoch))[positions]


@pytest.mark.parametrize(
    ("order", "complaint"),
    [
        (resampling(RandomSampler(DATA)), "draws a whole epoch"),
        (lambda _, positions: np.random.permutation(24)[positions], "draws a whole epoch"),
        (resampling(RandomSampler(DATA, generator=torch.Generator())), "each time"),
        (seeded_by_epoch, None),
        (lambda _, positions: torch.multinomial(torch.ones(24), len(positions), True), None),
        (lambda _, positions: positions // 2 * 2 + torch.randint(2, positions.shape), None),
    ],
)
def test_order_that_is_no_function_of_its_arguments_draws_a_warning(order, complaint, warnings):
    run, loss = start(order=order)
    list(run.steps(loss, max_steps=2))
    assert [complaint in warning for warning in warnings()] == ([True] if complaint else [])


class Shadow:
    """It averages through `.data`, which changes no tensor's version."""

    def __init__(self, model):
        self.weight = model.weight.detach().clone()

    def update(self, model):
        self.weight.data.lerp_(model.weight.data, 0.1)

    def state_dict(self):
        return {"weight": self.weight}

    def load_state_dict(self, state):
        self.weight.copy_(state["weight"])


@pytest.mark.parametrize("registered", [False, True])
def test_each_variable_that_changes_outside_the_state_is_named(registered, warnings):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    per_epoch = lr_scheduler.ChainedScheduler(parts)
    average = AveragedModel(model)
    self = types.SimpleNamespace(shadows={"slow": Shadow(model)})
    teacher, wrapper = copy.deepcopy(model), nn.Sequential(model)
    state = {"a": per_epoch, "b": average, "c": self.shadows["slow"]}
    run, loss = start(model, optimizer=optimizer, state=state if registered else {})
    del state
    for epoch in run.epochs(2):
        for _ in epoch.steps(loss):
            optimizer.step()
            average.update_parameters(model)
            self.shadows["slow"].update(model)
            teacher(DATA.tensors[0]), wrapper(DATA.tensors[0])
        per_epoch.step()
    named = {warning.split("`")[1] for warning in warnings()}
    lost = {"per_epoch", "parts[0]", "parts[1]", "average", "self.shadows['slow']"}
    assert named == (set() if registered else lost)


@pytest.mark.parametrize("of_the_model", [True, False])
def test_optimizer_that_the_loop_makes_for_the_model_is_named(of_the_model, warnings):
    model = nn.Linear(4, 1)
    run, loss = start(model)
    for epoch in run.epochs(1):
        list(epoch.steps(loss))
        second = torch.optim.SGD((model if of_the_model else nn.Linear(4, 1)).parameters(), 0.1)
        second.zero_grad()
    named = [warning.split("`")[1] for warning in warnings()]
    assert named == (["second"] if of_the_model else [])


def test_state_that_begins_to_change_late_is_named(warnings, monkeypatch):
    model = nn.Linear(4, 1)
    average = AveragedModel(model)
    run, loss = start(model, torch.utils.data.ConcatDataset([DATA] * 200))
    for step in run.steps(loss, max_steps=140):
        if step.number > 130:
            monkeypatch.setattr("lockstep._checks.unregistered_state._SECONDS_BETWEEN_SCANS", 0)
            average.update_parameters(model)
        if step.number == 139:
            named = [warning.split("`")[1] for warning in warnings()]
    assert named == ["average"]


class Accuracy(nn.Module):
    """It keeps its sums as torchmetrics does, outside its state_dict."""

    def __init__(self):
        super().__init__()
        self.total = torch.zeros(())

    def update(self, values):
        self.total += len(values)

    def compute(self):
        return self.total


def test_metric_that_sees_one_trainers_share_is_named(warnings):
    model = nn.Linear(4, 1)
    model.in_training, partial, whole = Accuracy(), Accuracy(), Accuracy()
    run, loss = start(model)

    def train(batch):
        model.in_training.update(batch[1])
        return loss(batch)

    def check(batch):
        partial.update(batch[1])
        return lockstep.Loss(loss(batch), predictions={"y": batch[1]})

    for epoch in run.epochs(2):
        list(epoch.steps(train))
        whole.update(run.evaluate(DATA, check).predictions["y"])
    found = warnings()
    assert [warning.split("`")[1] for warning in found] == ["model.in_training", "partial"]
    assert all("one trainer's share" in warning for warning in found)


def test_calls_from_another_thread_wait_for_the_step_without_blocking(capfd):
    run, loss = start()
    calls = []

    def asking(batch):
        calls.append(len(calls))
        # The warm-up has taken one call, so this is the second micro-batch of step 2.
        if calls[-1] == 4:
            pool.submit(run.save, "other").result()
            pool.submit(run.log, other=1).result()
            with pytest.raises(lockstep.Error, match="another thread"):
                pool.submit(run.evaluate, DATA, loss).result()
        return loss(batch)

    with ThreadPoolExecutor(1) as pool:
        list(run.steps(asking, max_steps=3))
    manifests = [json.loads(path.read_text()) for path in Path().rglob("manifest.json")]
    assert [each["step"] for each in manifests if each.get("tags")] == [2]
    assert "step 2: other 1" in capfd.readouterr().err


def test_no_figure_from_another_thread_is_lost(capfd):
    run, loss = start()
    logged, done = [], threading.Event()

    def monitor():
        while not done.is_set():
            run.log(**{f"sample_{len(logged)}": 1})
            logged.append(None)
            done.wait(0.0001)

    thread = threading.Thread(target=monitor)
    for step in run.steps(loss, max_steps=300):
        if step.number == 1:
            thread.start()
        if step.number == 300:
            done.set()
            thread.join()
    assert capfd.readouterr().err.count(": sample_") == len(logged)
