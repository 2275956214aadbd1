"""How Python's objects become tensors and JSON."""

import collections
import json
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import load, save

from lockstep._state import serialization
from lockstep._state.optimizer import OptimizerState
from lockstep._state.parts import Part

CPU = torch.device("cpu")
# It stands for a GPU: PyTorch refuses to mix its tensors with the CPU's.
META = torch.device("meta")


def through_a_file(tree, own=None):
    tensors = {
        name: tensor.contiguous().clone()
        for name, tensor in serialization.encode(tree, "tree", CPU).items()
    }
    return serialization.decode(load(save(tensors)), CPU, lambda: own)


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**80, -0.0, float("inf"), float("nan"), "naïve \udcff", b"\0\xff"],
        {1: (2, [3]), "1": {frozenset({4})}, (5, 6): torch.Size([7]), None: torch.bfloat16},
        collections.OrderedDict(b=collections.Counter({30: 1}), a=collections.deque([1, 2], 5)),
        [
            np.float32(0.1),
            np.float64(0.1),
            np.bool_(True),
            np.arange(6).reshape(2, 3).T,
            np.zeros(0),
        ],
        {"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}, "_structure": torch.tensor(3)},
        torch.eye(3).to_sparse(),
        ["tensor", "x", False, None],
    ],
    ids=lambda value: type(value).__name__,
)
def test_value_comes_back_with_its_types(value):
    assert repr(through_a_file(value)) == repr(value)


def test_tensor_keeps_its_layout():
    tensor = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    back = through_a_file(tensor)
    assert (back.stride(), back.tolist()) == (tensor.stride(), tensor.tolist())


def test_code_comes_from_the_receiver_and_never_from_the_state():
    sent = {"f": abs, "lists": collections.defaultdict(set, a={1})}
    back = through_a_file(sent, own={"f": len, "lists": collections.defaultdict(list)})
    assert (back["f"], back["lists"].default_factory, back["lists"]) == (len, list, {"a": {1}})
    with pytest.raises(ValueError, match="function"):
        through_a_file(sent, own={})


@pytest.mark.parametrize("node", [["pickle", pickle.dumps(1).hex()], ["dtype", "load"], {"a": 1}])
def test_unknown_kind_is_not_built(node):
    text = torch.tensor(list(json.dumps(node).encode()), dtype=torch.uint8)
    with pytest.raises(ValueError, match="no known kind"):
        serialization.decode({serialization.STRUCTURE_KEY: text}, CPU, lambda: None)


def adam_on(device, kind=torch.optim.Adam):
    model = torch.nn.Linear(2, 2, device=device)
    optimizer = kind(model.parameters())

    def step():
        model(torch.ones(2, device=device)).sum().backward()
        optimizer.step()

    return optimizer, step, Part("optimizer", OptimizerState(optimizer, model), device)


def test_optimizer_that_was_saved_on_a_cpu_goes_on_on_another_device():
    _, step, saved = adam_on(CPU)
    step()
    optimizer, step, restored = adam_on(META)
    restored.load_state_dict(saved.state_dict())
    for slots in optimizer.state.values():
        assert (slots["exp_avg"].device, slots["step"].item()) == (META, 1)
    step()


def test_what_an_optimizer_keeps_on_the_host_stays_there_on_a_joiner():
    _, step, sent = adam_on(META, torch.optim.NAdam)
    step()
    optimizer, _, received = adam_on(META, torch.optim.NAdam)
    received.load_state_dict(sent.state_dict())
    assert [slots["mu_product"].device for slots in optimizer.state.values()] == [CPU, CPU]


def test_optimizer_that_only_a_gpu_can_run_goes_on_on_a_cpu():
    optimizer, step, saved = adam_on(CPU)
    step()
    optimizer.param_groups[0]["capturable"] = True
    optimizer, step, restored = adam_on(CPU)
    restored.load_state_dict(saved.state_dict())
    step()
    assert [slots["step"].item() for slots in optimizer.state.values()] == [2, 2]


@pytest.mark.parametrize(("saved_on", "expected"), [(CPU, META), (META, CPU)])
def test_host_tensor_follows_the_receivers_own_only_from_a_cpu_job(saved_on, expected):
    saved = serialization.encode(
        {"average": torch.ones(2), "count": torch.ones(())}, "tree", saved_on
    )
    own = {"average": torch.ones(2, device=META), "count": torch.ones(())}
    back = serialization.decode(saved, META, lambda: own)
    assert (back["average"].device, back["count"].device) == (expected, CPU)
