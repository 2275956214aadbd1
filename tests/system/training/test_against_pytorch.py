"""Lockstep computes what PyTorch does."""

import json
import subprocess

import pytest
import safetensors.torch
import torch
from harness import ddp_reference, probe
from harness.cli import lockstep, run
from harness.jobs import write_job
from harness.programs import ROOT, TIMEOUT, environment, program_path
from reference_models import cross_entropy, default_model
from torch.utils.data import DataLoader, DistributedSampler

# Four micro-batches. An epoch of 240 samples ends in a short step, which DDP need not pad.
COMMON = {"seed": 3, "epochs": 100, "max_steps": 50, "global_batch": 28, "micro_batch": 7}
CASES = {
    "cnn": {
        "model": {
            "kind": "cnn",
            "channels": [4, 8],
            "hidden": [16],
            "classes": 4,
            "batch_norm": True,
        },
        "optimizer": {
            "kind": "sgd",
            "lr": 0.02,
            "momentum": 0.9,
            "nesterov": True,
            "weight_decay": 0.01,
        },
    },
    "mlp": {
        "model": {"kind": "mlp", "hidden": [32, 16], "classes": 4},
        "optimizer": {"kind": "adamw", "lr": 0.01, "betas": [0.8, 0.95], "weight_decay": 0.1},
        "schedule": {"kind": "cosine", "warmup_steps": 10},
        "clip_grad_norm": 0.3,
    },
    "gpt": {
        "model": {"kind": "gpt", "layers": 2, "width": 16, "heads": 2, "context": 8},
        "data": {"train": {"text": "text"}},
        "optimizer": {"kind": "sgd", "lr": 0.1},
    },
    "bf16": {
        "model": {"kind": "mlp", "hidden": [16], "classes": 4},
        "optimizer": {"kind": "sgd", "lr": 0.1},
        "precision": "bf16",
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the data, and what DDP made of each case."""
    path = tmp_path_factory.mktemp("ddp")
    write_job(path)
    (path / "text").write_bytes((b"Every trainer takes the same step. " * 60)[: 240 * 8 + 1])
    (path / "cases.json").write_text(json.dumps({k: COMMON | v for k, v in CASES.items()}))
    env = environment(GLOO_SOCKET_IFNAME="lo")
    command = [program_path("python"), "-m", ddp_reference.__name__, path]
    subprocess.run(command, cwd=ROOT / "bench", env=env, check=True, timeout=TIMEOUT)
    return path


def train(folder, case, trainers, **keys):
    """The job's events, and its model by way of a .pt export."""
    out = folder / "-".join([case, str(trainers), *keys])
    job = write_job(folder, **COMMON | CASES[case] | keys, checkpoint={"dir": str(out)})
    events = run(job, trainers)
    assert set(events.values("step", "world_size")) == {trainers}
    lockstep("export", out, out / "model.pt")
    model = ddp_reference.build_model(COMMON | CASES[case])
    model.load_state_dict(torch.load(out / "model.pt"))
    return events, model


@pytest.mark.parametrize("trainers", [1, 2, 3])
@pytest.mark.parametrize("case", ["cnn", "mlp", "gpt"])
def test_fifty_steps_match_ddp_at_world_size_four(folder, case, trainers):
    expected = torch.load(folder / f"{case}.ddp.pt")
    # On three trainers the others are recut, which would give BatchNorm other groups.
    events, model = train(folder, case, trainers, recut=case != "cnn")
    assert events.values("step", "loss") == pytest.approx(expected["losses"], rel=1e-4, abs=1e-5)
    assert expected["losses"][-1] < 0.7 * expected["losses"][0]
    torch.testing.assert_close(model.state_dict(), expected["state"], rtol=1e-4, atol=1e-5)


def test_reproducible_mode_matches_ddp_too(folder):
    _, model = train(folder, "cnn", 3, reproducible=True)
    expected = torch.load(folder / "cnn.ddp.pt")["state"]
    torch.testing.assert_close(model.state_dict(), expected, rtol=1e-4, atol=1e-5)


def test_bf16_matches_ddp_under_autocast(folder):
    expected = torch.load(folder / "bf16.ddp.pt")["losses"]
    losses = train(folder, "bf16", 2)[0].values("step", "loss")
    assert losses == pytest.approx(expected, rel=0.01)
    # Before any update the two agree far more closely than float32 would with either.
    assert losses[0] == pytest.approx(expected[0], rel=1e-6)
    exact = train(folder, "bf16", 1, precision="float32")[0].values("step", "loss")
    assert exact[0] != pytest.approx(expected[0], rel=1e-5)


def test_sharded_evaluation_equals_one_pass_over_the_exported_model(folder):
    events, model = train(folder, "cnn", 3, max_steps=5)
    inputs, targets = ddp_reference.load_data(folder, CASES["cnn"]).tensors
    scores = model.eval()(inputs)
    assert events.of("epoch")[0]["eval"] == {
        "samples": 240,
        "loss": pytest.approx(cross_entropy(scores, targets).item(), rel=1e-5),
        "accuracy": pytest.approx((scores.argmax(1) == targets).float().mean().item()),
    }


def test_both_export_formats_hold_the_same_tensors(folder, tmp_path):
    events, model = train(folder, "cnn", 1, max_steps=2)
    lockstep("export", events.finished["checkpoint"], "-o", tmp_path / "model.safetensors")
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(state, dict(model.state_dict()), rtol=0, atol=0)
    assert state["conv_norms.0.num_batches_tracked"] == 2


@pytest.mark.parametrize(
    ("kind", "count"), [("mlp", 1_863_690), ("cnn", 421_642), ("gpt", 3_307_264)]
)
def test_default_models_are_the_reference_workloads(tmp_path, kind, count):
    fashion = ROOT / "examples/data"
    images = {
        "inputs": str(fashion / "t10k-images-idx3-ubyte.gz"),
        "targets": str(fashion / "t10k-labels-idx1-ubyte.gz"),
    }
    data = {"train": {"text": __file__} if kind == "gpt" else images}
    job = write_job(tmp_path, model={"kind": kind}, data=data, optimizer={"lr": 0}, max_steps=1)
    state = safetensors.torch.load_file(f"{run(job, 1).finished['checkpoint']}/model.safetensors")
    torch.testing.assert_close(state, dict(default_model(kind).state_dict()), rtol=0, atol=1e-8)
    assert sum(tensor.numel() for tensor in state.values()) == count


@pytest.mark.parametrize(
    ("trainers", "options"),
    [(1, {"seed": 0}), (3, {"seed": 2**31 - 1}), (2, {"shuffle": False}), (2, {"drop_last": True})],
)
def test_sample_order_is_distributed_samplers(tmp_path, trainers, options):
    samples, ranks = 44, 4
    data = probe.make_data(samples)
    run(
        probe.write_job(
            tmp_path, data, global_batch=12, micro_batch=3, epochs=3, recut=False, **options
        ),
        trainers,
    )

    drop_last = options.get("drop_last", False)
    expected = []
    for epoch in range(3):
        loaders = []
        for rank in range(ranks):
            sampler = DistributedSampler(range(samples), ranks, rank, **options)
            sampler.set_epoch(epoch)
            loaders.append(DataLoader(range(samples), 3, sampler=sampler, drop_last=drop_last))
        expected += [sorted(ids.tolist() for ids in step) for step in zip(*loaders, strict=True)]
    assert probe.samples_by_step(tmp_path) == dict(enumerate(expected, 1))
