"""What a micro-batch may do to the model besides giving gradients, in a plain process."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization

import lockstep

POINTS = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loss_of(model):
    return lambda batch: F.mse_loss(model(batch), batch.sum(1, keepdim=True))


def train(model, loss=None, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    options = {"global_batch": 8, "shuffle": False, "num_workers": 0} | options
    for _ in lockstep.Run(model, optimizer, POINTS, **options).steps(
        loss or loss_of(model), max_steps=3
    ):
        optimizer.step()


def assert_trains_as_in_plain_pytorch(model, wrap=lambda model: model):
    plain, model = copy.deepcopy(model), wrap(model)
    optimizer = torch.optim.SGD(plain.parameters(), 0.05)
    for batch in POINTS.split(8):
        optimizer.zero_grad()
        loss_of(plain)(batch).backward()
        optimizer.step()
    train(model)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.filterwarnings("ignore")
def test_quantisation_aware_training():
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    assert_trains_as_in_plain_pytorch(quantization.prepare_qat(model))


class InitialisedByData(nn.Linear):
    initialised = False

    def forward(self, x):
        if not self.initialised:
            self.initialised = True
            self.bias.data.copy_(-F.linear(x, self.weight).mean(0))
        return super().forward(x)


class AddsABuffer(nn.Linear):
    def forward(self, x):
        if not hasattr(self, "total"):
            self.register_buffer("total", torch.zeros(4))
        self.total += x.sum(0)
        return super().forward(x - self.total / 8)


@pytest.mark.parametrize("kind", [InitialisedByData, AddsABuffer])
def test_first_pass_sets_the_model_up(kind):
    assert_trains_as_in_plain_pytorch(kind(4, 1))


def test_scripted_model():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    with pytest.warns((DeprecationWarning, FutureWarning)):
        assert_trains_as_in_plain_pytorch(model, torch.jit.script)


def test_optimizer_in_a_gradients_hook_is_refused():
    def update(parameter):
        parameter.data.sub_(parameter.grad, alpha=0.1)
        parameter.grad = None

    model = nn.Linear(4, 1)
    model.bias.register_post_accumulate_grad_hook(update)
    with pytest.raises(lockstep.Error, match="hook updates the parameter bias"):
        train(model)


class Misbehaving(nn.Linear):
    """Calls `act` in the second step, so the warm-up sees nothing."""

    def __init__(self, act):
        super().__init__(4, 1)
        self.act = act
        self.register_buffer("steps", torch.zeros(1))

    def forward(self, x):
        self.steps += 1
        if self.steps[0] == 2:
            with torch.no_grad():
                self.act(self)
        return super().forward(x)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda model: model.bias.mul_(2), "changed the parameter bias, which the first did not"),
        (lambda model: model.steps.resize_(2), r"the buffer steps F32\[2\], not F32\[1\]"),
    ],
)
def test_late_change_that_cannot_be_undone_is_refused(act, message):
    with pytest.raises(lockstep.Error, match=message):
        train(Misbehaving(act))


def test_gradient_of_a_parameter_that_is_frozen_between_micro_batches_is_refused():
    model = nn.Linear(4, 1)

    def loss(batch):
        model.bias.requires_grad_(True)
        loss_of(model)(batch).backward()
        model.bias.requires_grad_(False)
        return loss_of(model)(batch)

    with pytest.raises(lockstep.Error, match="bias got a gradient, but was frozen"):
        train(model, loss)
