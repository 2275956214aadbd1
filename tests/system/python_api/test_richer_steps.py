"""Steps with several passes, with a loss over the whole global batch, and with loss scaling."""

import copy
import itertools
import json
import random

import pytest
import torch
import torch.nn.functional as F
from harness import scripts
from harness.cli import run as run_job
from torch import nn

import lockstep

POINTS = torch.randn(22, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start(model, optimizer=None, data=POINTS, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    options = {"global_batch": 8, "micro_batch": 2, "shuffle": False, "num_workers": 0} | options
    return lockstep.Run(model, optimizer, data, **options)


class Gan(nn.ModuleList):
    """Its generator's input is the batch, so that a plain loop can repeat it."""

    def __init__(self):
        super().__init__([nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 3), nn.Tanh())])

    def d_loss(self, batch):
        self[0].requires_grad_(False)
        self[1].requires_grad_(True)
        real = batch.pop("x").requires_grad_()
        score = self[1](real)
        (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
        penalty = slope.square().sum(1).mean()
        self.shown = self[0](real.detach())  # It is stored, but no other pass uses it.
        loss = self[1](self.shown).mean() - score.mean() + penalty
        return lockstep.Loss(loss, metrics={"penalty": penalty})

    def g_loss(self, batch):
        self[0].requires_grad_(True)
        self[1].requires_grad_(False)
        return -self[1](self[0](batch.pop("x").mul_(2))).mean()

    def optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.05, eps=0.01) for part in self]


def test_gan_with_a_gradient_penalty_trains_as_in_plain_pytorch():
    gan = Gan()
    twin = copy.deepcopy(gan)
    (g_ours, d_ours), (g_theirs, d_theirs) = gan.optimizers(), twin.optimizers()
    run = start(gan, g_ours, [{"x": point} for point in POINTS], state={"d": d_ours})
    before = dict.fromkeys(("first", "second"), (gan.d_loss, d_ours.step))
    steps = run.steps(gan.g_loss, before=before, max_steps=3)
    for step, x in zip(steps, POINTS.split(8), strict=True):
        g_ours.step()
        expected = {}
        for name in before:
            twin.zero_grad()
            loss = twin.d_loss({"x": x.clone()})
            loss.value.backward()
            d_theirs.step()
            expected |= {name: loss.value.item(), f"{name}/penalty": loss.metrics["penalty"].item()}
        twin.zero_grad()
        twin.g_loss({"x": x.clone()}).backward()
        g_theirs.step()
        assert step.metrics == pytest.approx(expected, abs=1e-5)
    torch.testing.assert_close(gan.state_dict(), twin.state_dict())


def test_pass_that_is_not_finite_ends_its_step():
    model, calls = nn.Linear(4, 1), []

    def first(x):
        return model(x).mean() / (0 if (x == POINTS[8]).all(1).any() else 1)

    before = {"first": (first, lambda: calls.append("update"))}
    for step in start(model).steps(lambda x: model(x).mean(), before=before, max_steps=3):
        calls.append(step.number)
    assert calls == ["update", 1, "update", 3]


def test_pass_without_weight_is_left_out():
    model, calls = nn.Linear(4, 1), []

    def lazy(x):
        return model(x).mean() if calls[-1:] == [1] else lockstep.Loss(torch.zeros(()), weight=0)

    before = {"lazy": (lazy, lambda: calls.append("update"))}
    for step in start(model).steps(lambda x: model(x).mean(), before=before, max_steps=3):
        calls.append(step.number)
        assert ("lazy" in step.metrics) == (step.number == 2)
    assert calls == [1, "update", 2, 3]


def test_tensor_that_is_left_for_another_function_is_refused_but_a_cache_is_not():
    model, stored = nn.Linear(4, 4), {}

    def first(x):
        stored["fakes"] = model(x) * stored.setdefault("table", torch.arange(4.0))
        return stored["fakes"]

    def train(**functions):
        return list(start(model).steps(**functions, max_steps=1))

    before = {"first": (lambda x: first(x).mean(), print)}
    assert train(loss=lambda x: (model(x) * stored["table"]).mean(), before=before)
    assert stored["fakes"].isfinite().all()
    with pytest.raises(lockstep.Error, match=r"leaves a tensor in `stored\['fakes'\]`"):
        train(loss=lambda _: model(stored["fakes"].detach()).mean(), before=before)
    with pytest.raises(lockstep.Error, match=r"leaves a tensor in `stored\['fakes'\]`"):
        train(loss=lambda rows: rows.mean() + stored["fakes"].mean(), features=first)


BETWEEN_PASSES = """
run = start(reproducible=True, num_workers=0)
bodies = []

def update():
    optimizer.step()
    run.log(between=model.bias[0])

def last(batch):
    if len(bodies) == 2 and Path("faults").exists() and not run.is_leader and first_to("died"):
        die()
    return loss(batch + 1)

for step in run.steps(last, before={"first": (loss, update)}, max_steps=4):
    optimizer.step()
    run.log(after=model.bias[0])
    bodies.append(step.number)
"""


def test_job_resumes_between_two_passes(tmp_path):
    """The survivor is too few to go on, and saves a state that has had one pass of step 3."""
    expected = run_job(scripts.write_job(tmp_path / "calm", BETWEEN_PASSES), 1)
    keys = {"workers": {"min": 2}, "checkpoint": {"dir": "out", "every_steps": 0, "keep": 9}}
    job = scripts.write_job(tmp_path / "job", BETWEEN_PASSES, **keys)
    (job.parent / "faults").touch()
    events = run_job(job, 2, "--set", "workers.max=2")
    (between,) = job.parent.glob("out/*/earlier-passes.safetensors")
    assert json.loads(between.with_name("manifest.json").read_text())["step"] == 2
    assert len(events.of("metrics")) == 8
    for key in (("step", "loss"), ("step", "metrics"), ("metrics", "values")):
        assert events.values(*key) == expected.values(*key)

    for later in job.parent.glob("out/*-step00000004-*"):
        later.rename(tmp_path / later.name)
    resumed = run_job(job, 2)
    assert resumed.values("step", "metrics") == expected.values("step", "metrics")[2:]
    hashes = {each.finished["weights_hash"] for each in (expected, events, resumed)}
    assert len(hashes) == 1


class Moco(nn.Module):
    """Its loss keeps the keys of the whole step in a buffer, for the next."""

    def __init__(self):
        super().__init__()
        self.query = nn.Linear(4, 3)
        self.temperature = nn.Parameter(torch.tensor(2.0))
        self.register_buffer("queue", torch.zeros(5, 3))

    def features(self, x):
        with torch.no_grad():
            keys = self.query(x.flip(1))
        return {"queries": self.query(x), "keys": keys, "hard": x[:, 0] > 0}

    def loss(self, features):
        queries, keys = features["queries"], features["keys"]
        queries /= self.temperature.detach()
        logits = self.temperature * queries @ torch.cat([keys, self.queue]).T
        self.queue.copy_(keys[-5:])
        losses = F.cross_entropy(logits, torch.arange(len(keys)), reduction="none")
        return (losses * (1 + features["hard"])).mean()


@pytest.mark.parametrize("micro_batch", [1, 2, 8])
def test_loss_over_features_trains_as_on_the_whole_batch(micro_batch):
    model = Moco()
    twin = copy.deepcopy(model)
    ours, theirs = (torch.optim.SGD(each.parameters(), 0.1) for each in (model, twin))
    run = start(model, ours, micro_batch=micro_batch)
    steps = run.steps(model.loss, features=model.features, max_steps=3)
    for step, x in zip(steps, POINTS.split(8), strict=True):
        ours.step()
        theirs.zero_grad()
        expected = twin.loss(twin.features(x))
        expected.backward()
        theirs.step()
        assert (step.loss, step.weight) == (pytest.approx(expected.item(), rel=1e-5), len(x))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_features_are_computed_again_with_the_same_random_numbers():
    model = nn.Linear(4, 4, bias=False)

    def features(x):
        return F.dropout(model(x), 0.5) * random.random()

    for step in start(model).steps(lambda all: all.sum(), features=features, max_steps=3):
        # The loss is linear in the weights, so their gradient gives it back.
        assert (model.weight * model.weight.grad).sum().item() == pytest.approx(step.loss, abs=1e-5)


NOISY_BACKWARD = """
run = start(reproducible=True, num_workers=0)

def features(batch):
    hidden = nn.functional.dropout(model(batch), 0.2)
    hidden.register_hook(lambda gradient: gradient * torch.rand_like(gradient))
    return hidden

for _ in run.steps(lambda x: (x @ x.T).logsumexp(1).mean(), features=features, max_steps=2):
    optimizer.step()
"""


def test_backward_pass_through_features_draws_the_same_on_any_number_of_trainers(tmp_path):
    hashes = set()
    for trainers in (1, 3):
        job = scripts.write_job(tmp_path / str(trainers), NOISY_BACKWARD, workers={"min": trainers})
        hashes.add(run_job(job, trainers).finished["weights_hash"])
    assert len(hashes) == 1


def test_scaler_skips_the_steps_that_overflow_as_in_plain_pytorch():
    def parts(model):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=0.01)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19, growth_interval=2)

        @torch.autocast("cpu", torch.float16)
        def loss(x):
            return F.mse_loss(model(x), x)

        return optimizer, scaler, loss

    model = nn.Linear(4, 4)
    twin = copy.deepcopy(model)
    (ours, our_scaler, our_loss), (theirs, their_scaler, their_loss) = parts(model), parts(twin)
    run = start(model, ours, micro_batch=8, state={"scaler": our_scaler})
    scales = []
    for step, x in zip(run.steps(our_loss, max_steps=12), POINTS.split(8) * 4, strict=True):
        our_scaler.step(ours)
        our_scaler.update()
        theirs.zero_grad()
        expected = their_loss(x)
        their_scaler.scale(expected).backward()
        their_scaler.step(theirs)
        their_scaler.update()
        assert step.loss == pytest.approx(expected.item())
        assert our_scaler.get_scale() == their_scaler.get_scale()
        scales.append(our_scaler.get_scale())
    assert {later / earlier for earlier, later in itertools.pairwise(scales)} == {0.5, 1, 2}
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_scaler_recovers_from_a_loss_that_its_scale_made_infinite():
    """That happens to a gradient penalty that is computed as PyTorch's recipe says."""
    model, scaler = nn.Linear(4, 1), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @torch.autocast("cpu", torch.float16)
    def loss(x):
        score = model(x.requires_grad_()).sum()
        (slope,) = torch.autograd.grad(scaler.scale(score.float()), x, create_graph=True)
        return (slope / scaler.get_scale()).square().mean()

    losses = []
    for step in start(model, optimizer, state={"scaler": scaler}).steps(loss, max_steps=9):
        scaler.step(optimizer)
        scaler.update()
        losses.append(step.loss)
    assert torch.tensor(losses).isfinite().tolist() == [False] * 5 + [True] * 4


def test_overflow_in_the_last_step_of_a_zip_ends_only_the_epoch():
    model, scaler = nn.Linear(4, 1), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run, numbers = start(model, optimizer, state={"scaler": scaler}), []

    def loss(x):
        return (model(x) * 0).sqrt().mean() if len(numbers) == 2 else model(x).mean()

    for epoch in run.epochs(2):
        for _, step in zip(range(3), epoch.steps(loss), strict=False):
            scaler.step(optimizer)
            scaler.update()
            numbers.append(step.number)
    assert (numbers, scaler.get_scale()) == ([1, 2, 3, 4, 5, 6], 2**15)


MODEL = nn.Linear(4, 2)
GENERATOR = torch.Generator()


def mean(x):
    return MODEL(x).mean()


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ({"loss": mean, "before": [(mean, print)]}, "`before` must be a dict"),
        ({"loss": mean, "before": {"critic": mean}}, "`before` must be a dict"),
        ({"loss": mean, "before": {"loss": (mean, print)}}, "cannot be called 'loss'"),
        ({"loss": sum, "features": lambda x: (MODEL(x), 3)}, "gave Tensor, int"),
        ({"loss": sum, "features": lambda x: (MODEL(x), MODEL.bias[0])}, "one row for each sample"),
        (
            {"loss": torch.sum, "features": lambda x: MODEL(x)[:, : 1 + int(x[0, 0] > 0)]},
            "pool or pad them",
        ),
        (
            {
                "loss": torch.sum,
                "features": lambda x: MODEL(x) * torch.rand(2, generator=GENERATOR),
            },
            "another result when it ran again",
        ),
    ],
)
def test_step_that_cannot_be_right_is_refused(functions, message):
    with pytest.raises(lockstep.Error, match=message):
        list(start(MODEL).steps(**functions, max_steps=3))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("scales the loss", "give the loss itself"),
        ("steps directly", r"call scaler.step\(optimizer\)"),
        ("updates too late", r"must end with scaler.update\(\)"),
        ("always overflows", "in step 100 the loss or its scaled gradient"),
        ("first pass always overflows", "in step 100 the loss or its scaled gradient"),
    ],
)
def test_misused_scaler_is_refused(mistake, message):
    model, scaler = nn.Linear(4, 1), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run = start(model, optimizer, state={"scaler": scaler})

    def overflowing(x):
        return (model(x) * 0).sqrt().mean()

    def update():
        optimizer.step() if mistake == "steps directly" else scaler.step(optimizer)
        scaler.update()

    functions = {"loss": lambda x: model(x).mean()} | {
        "scales the loss": {"loss": lambda x: scaler.scale(model(x).mean())},
        "updates too late": {"before": {"first": (overflowing, lambda: scaler.step(optimizer))}},
        "always overflows": {"loss": overflowing},
        "first pass always overflows": {"before": {"first": (overflowing, update)}},
    }.get(mistake, {})

    def train():
        for _ in run.steps(**functions, max_steps=200):
            update()

    with pytest.raises(lockstep.Error, match=message):
        train()
