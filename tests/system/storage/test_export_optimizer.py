"""Plain PyTorch goes on from an exported optimizer as if it had never been interrupted."""

import json
import math
import runpy
import shutil
import textwrap

import pytest
import torch
from harness import ddp_reference, probe, scripts
from harness.cli import lockstep, refusal, run
from harness.jobs import write_job
from harness.programs import ROOT
from reference_models import Classifier, Gpt, cross_entropy
from safetensors.torch import load_file
from torch.utils.data import DataLoader, DistributedSampler

pytestmark = pytest.mark.filterwarnings("ignore:Validating sparse tensor")

FIRST_RELEASE = ROOT / "tests/data/first-release"

PROGRAM = """
    import numpy as np
    import torch
    from torch import nn

    def build():
        torch.manual_seed(0)
        model = nn.ModuleDict(
            {"table": nn.Embedding(9, 18, sparse=True), "conv": nn.Conv2d(2, 3, 2)}
        ).to(memory_format=torch.channels_last)
        conv = model["conv"]
        groups = [{"params": [conv.bias], "limit": float("inf")}, {"params": [conv.weight]}]
        adam = torch.optim.AdamW(groups, 0.05, amsgrad=True, fused=True)
        return model, adam, torch.optim.SGD(model["table"].parameters(), 0.1, momentum=0.9)

    def loss_of(model, ids):
        return model["conv"](model["table"](ids).view(-1, 2, 3, 3)).square().mean()

    def update(adam, sgd):
        adam.step()
        sgd.step()
        adam.param_groups[0]["lr"] *= np.cos(0.5)
    """


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("optimizers")
    (path / "program.py").write_text(textwrap.dedent(PROGRAM))
    body = """
        model, adam, sgd = build()
        run = lockstep.Run(
            model, adam, torch.arange(8), global_batch=8, num_workers=0, state={"sparse": sgd}
        )
        for _ in run.steps(lambda ids: loss_of(model, ids), max_steps=3):
            update(adam, sgd)
        """
    source = scripts.PRELUDE + textwrap.dedent(PROGRAM) + textwrap.dedent(body)
    (path / "train.py").write_text(source)
    assert scripts.run(path, 1, "train.py").finished["state"] == "succeeded"
    return path


def test_script_with_two_optimizers(folder):
    program = runpy.run_path(str(folder / "program.py"))

    def train(model, adam, sgd, steps):
        for _ in range(steps):
            model.zero_grad()
            program["loss_of"](model, torch.arange(8)).backward()
            program["update"](adam, sgd)
        return model.state_dict()

    out = folder / "both"
    report = json.loads(lockstep("export", folder / "out", out, "--optimizer", "--json").stdout)
    assert report["optimizers"] == {
        "optimizer": f"{out}/optimizer.pt",
        "sparse": f"{out}/sparse.pt",
    }
    model, adam, sgd = program["build"]()
    model.load_state_dict(load_file(out / "model.safetensors"))
    state = torch.load(out / "optimizer.pt")
    assert state.keys() == {"state", "param_groups"}
    adam.load_state_dict(state)
    sgd.load_state_dict(torch.load(out / "sparse.pt"))
    assert adam.param_groups[0]["limit"] == math.inf
    torch.testing.assert_close(train(model, adam, sgd, 4), train(*program["build"](), 7))


def test_file_takes_one_optimizer_and_mistakes_are_refused(folder):
    export = ("export", folder / "out")
    lockstep(*export, "--optimizer", folder / "first.pt")
    lockstep(*export, folder / "second.pt", "--optimizer=sparse")
    assert "betas" in torch.load(folder / "first.pt")["param_groups"][0]
    assert torch.load(folder / "second.pt")["state"][0]["momentum_buffer"].is_sparse
    assert "choose from optimizer, sparse" in refusal(*export, folder / "x.pt", "--optimizer=model")
    assert "end its name in .pt" in refusal(*export, folder / "x.safetensors", "--optimizer")
    assert "--force" in refusal(*export, folder / "first.pt", "--optimizer")
    assert not list(folder.glob("x.*"))


def test_cpp_program_is_refused(tmp_path):
    run(probe.write_job(tmp_path, probe.make_data(8), epochs=1, global_batch=8, micro_batch=8), 1)
    assert "C++ program" in refusal("export", tmp_path / "out", tmp_path / "x.pt", "--optimizer")


def batches(data, size, epochs):
    sampler = DistributedSampler(data, num_replicas=1, rank=0)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        yield from DataLoader(data, batch_size=size, sampler=sampler)


def assert_goes_on(export, build, all_batches, done, rate=None):
    """`rate` gives each step's, but the first step after the export keeps the exported one."""

    def train(model, optimizer, first):
        for number, (inputs, targets) in list(enumerate(all_batches, 1))[first:]:
            if rate and (first == 0 or number > first + 1):
                optimizer.param_groups[0]["lr"] = rate(number)
            optimizer.zero_grad()
            cross_entropy(model(inputs), targets.long()).backward()
            optimizer.step()
        return model.state_dict()

    def start():
        torch.manual_seed(0)
        return build()

    model, optimizer = start()
    # The export has to bring the settings too.
    optimizer = type(optimizer)(model.parameters())
    model.load_state_dict(load_file(export / "model.safetensors"))
    optimizer.load_state_dict(torch.load(export / "optimizer.pt"))
    assert optimizer.param_groups[0]["param_names"] == [n for n, _ in model.named_parameters()]
    torch.testing.assert_close(
        train(model, optimizer, done), train(*start(), 0), rtol=1e-3, atol=1e-4
    )


def test_built_in_cnn_within_its_schedule(tmp_path):
    model = {"kind": "cnn", "channels": [2, 3], "hidden": [5], "classes": 4, "batch_norm": True}
    job = write_job(
        tmp_path,
        model=model,
        optimizer={"lr": 0.02, "betas": [0.8, 0.9], "eps": 1e-3, "weight_decay": 0.1},
        schedule={"kind": "cosine", "warmup_steps": 2},
        epochs=1,
        micro_batch=24,
        checkpoint={"dir": "out", "every_steps": 6},
    )
    run(job, 1)
    lockstep("export", job, tmp_path / "export", "--step", 6, "--optimizer")

    def build():
        net = Classifier((1, 8, 8), hidden=[5], channels=[2, 3], classes=4, batch_norm=True)
        return net, torch.optim.AdamW(net.parameters(), 0.02, (0.8, 0.9), 1e-3, 0.1)

    def rate(step):
        return 0.01 * (step if step <= 2 else 1 + math.cos(math.pi * (step - 3) / 8))

    data = ddp_reference.load_data(tmp_path, {"model": model})
    assert_goes_on(tmp_path / "export", build, list(batches(data, 24, 1)), 6, rate)


def test_built_in_gpt_has_its_parameters_in_pytorchs_order(tmp_path):
    (tmp_path / "text").write_text("some text " * 20)
    sizes = {"layers": 11, "width": 4, "heads": 2, "context": 4}
    data = {"train": {"text": "text"}}
    job = write_job(tmp_path, model={"kind": "gpt", **sizes}, data=data, max_steps=1)
    run(job, 1)
    lockstep("export", job, tmp_path / "optimizer.pt", "--optimizer")
    saved = torch.load(tmp_path / "optimizer.pt")
    names = saved["param_groups"][0]["param_names"]
    assert [(name, saved["state"][i]["exp_avg"].shape) for i, name in enumerate(names)] == [
        (name, parameter.shape) for name, parameter in Gpt(**sizes).named_parameters()
    ]


def test_first_releases_built_in_job(tmp_path):
    shutil.copytree(FIRST_RELEASE / "built-in", tmp_path, dirs_exist_ok=True)
    lockstep("export", tmp_path / "out", tmp_path / "export", "--optimizer")

    def build():
        net = Classifier((64,), hidden=[4], classes=4)
        return net, torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)

    data = ddp_reference.load_data(tmp_path, {"model": {"kind": "mlp"}})
    assert_goes_on(tmp_path / "export", build, list(batches(data, 8, 4)), 2)


def test_first_releases_script(tmp_path):
    lockstep("export", FIRST_RELEASE / "python/out", tmp_path, "--optimizer")
    program = {}
    source = (FIRST_RELEASE / "python/train.py").read_text()
    exec(source.partition("model, optimizer, scheduler = build()")[0], program)
    data = program["Waves"]()
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(5))[:48].view(6, 8)

    def train(model, optimizer, scheduler, steps):
        for indices in steps.tolist():
            optimizer.zero_grad()
            program["loss"](model, torch.stack([data[index] for index in indices])).backward()
            optimizer.step()
            scheduler.step()
        return model.state_dict()

    model, optimizer, scheduler = program["build"]()
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    optimizer.load_state_dict(torch.load(tmp_path / "optimizer.pt"))
    continued = train(model, optimizer, scheduler, order[3:])
    torch.testing.assert_close(continued, train(*program["build"](), order), rtol=1e-4, atol=1e-5)
