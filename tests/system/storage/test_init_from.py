"""A job takes its first weights from a file, as `load_state_dict` would."""

import os
from pathlib import Path

import pytest
import torch
from harness import jobs, scripts
from harness.cli import lockstep, refusal, run
from safetensors.torch import load_file, save_file
from torch import nn

SCRIPT = """
    torch.manual_seed(1)
    model = nn.ModuleDict({
        "embedding": nn.Embedding(6, 4),
        "norm": nn.BatchNorm1d(4),
        "decoder": nn.Linear(4, 6, bias=False),
        "head": nn.Linear(4, 3),
    })
    model.decoder.weight = model.embedding.weight
    torch.save(model.state_dict(), "own.pt")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run = lockstep.Run(model, optimizer, range(6), global_batch=6, num_workers=0)
    for epoch in run.epochs(1):
        torch.save(model.state_dict(), "loaded.pt")
        for step in epoch.steps(lambda batch: model.head(model.embedding(batch)).sum()):
            optimizer.step()
    """


def donor(classes=3):
    torch.manual_seed(2)
    embedding = torch.randn(6, 4)
    parts = nn.ModuleDict({"norm": nn.BatchNorm1d(4), "head": nn.Linear(4, classes)})
    parts.norm(torch.randn(5, 4))
    weights = parts.state_dict()
    weights.update({"embedding.weight": embedding, "decoder.weight": embedding})
    return weights


def without(weights, *names):
    return {name: tensor for name, tensor in weights.items() if name not in names}


def write(path, contents):
    if isinstance(contents, bytes):
        path.write_bytes(contents)
    else:
        (save_file if path.suffix == ".safetensors" else torch.save)(contents, path)
    return path


def loaded_by_script(folder, source, *flags):
    run(scripts.write_job(folder, SCRIPT), 1, "--init-from", source, *flags)
    return torch.load(folder / "loaded.pt")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("tied.safetensors", lambda weights: without(weights, "embedding.weight")),
        (
            "ddp.pt",
            lambda weights: {
                "epoch": 3,
                "model": {f"_orig_mod.module.{name}": value for name, value in weights.items()},
            },
        ),
        slow("plain.PTH", lambda weights: weights),
        slow(
            "parameters.bin",
            lambda weights: weights | {"head.bias": nn.Parameter(weights["head.bias"])},
        ),
    ],
)
def test_script_starts_from_a_file(tmp_path, name, wrap):
    source = write(tmp_path / name, wrap(donor()))
    torch.testing.assert_close(loaded_by_script(tmp_path, source), donor(), rtol=0, atol=0)


def test_new_head_is_left_as_the_script_made_it_and_other_types_are_cast(tmp_path):
    old = without(donor(classes=9), "norm.num_batches_tracked") | {"pooler.bias": torch.ones(1)}
    old = {name: tensor.bfloat16() for name, tensor in old.items()}
    source = tmp_path / "old.pt"
    torch.save(old, source, _use_new_zipfile_serialization=False)
    job = scripts.write_job(tmp_path, SCRIPT)
    line = refusal("run", job, "-w", 1, "--json", "--init-from", source)
    assert "head.weight is F32[3, 4], not BF16[9, 4]; pooler.bias is absent, not BF16[1]" in line
    assert "--init-skip" in line

    loaded = loaded_by_script(tmp_path, source, "--init-skip", "head", "--init-skip", "pool*")
    expected = torch.load(tmp_path / "own.pt")
    for name, tensor in without(old, "head.weight", "head.bias", "pooler.bias").items():
        expected[name] = tensor.float()
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made-by-the-file",)


@pytest.mark.parametrize(
    ("name", "contents", "skip", "complaint"),
    [
        ("code.pt", lambda: donor() | {"x": MakesAFolder()}, [], "which Lockstep does not run"),
        slow("module.pt", lambda: nn.Linear(1, 1), [], "torch.nn.modules.linear.Linear"),
        slow("tensor.pt", lambda: torch.ones(1), [], "it holds an object of the type Tensor"),
        slow(
            "nested.pt",
            lambda: {"g": donor(), "d": donor()},
            [],
            "its 'g' is of the type OrderedDict",
        ),
        slow("empty.pt", lambda: b"", [], "it is damaged"),
        slow("text.pt", lambda: b"version https://git-lfs\n", [], "it is damaged"),
        slow("x.pt", lambda: without(donor(), "head.bias"), [], "head.bias is F32[3], not absent"),
        slow("x.pt", lambda: donor() | {"head.bias": torch.arange(3)}, [], "F32[3], not I64[3]"),
        slow("x.pt", lambda: donor() | {"decoder.weight": torch.ones(6, 4)}, [], "model ties them"),
        slow("x.pt", donor, ["decoder"], "ties that to embedding.weight"),
        slow("x.pt", donor, ["hea"], "init_skip has 'hea', but neither"),
        slow("x.pt", donor, ["*"], "leaves nothing to load"),
    ],
)
def test_file_that_does_not_fit_is_refused(tmp_path, name, contents, skip, complaint):
    source = write(tmp_path / name, contents())
    job = scripts.write_job(tmp_path, SCRIPT, init_from=name, init_skip=skip or None)
    line = refusal("run", job, "-w", 1, "--json")
    assert f"init_from: {source}: " in line
    assert complaint in line
    assert not (tmp_path / "made-by-the-file").exists()


def test_built_in_job_starts_from_each_kind_of_export(tmp_path):
    first = run(jobs.write_job(tmp_path, max_steps=3), 1).finished
    trained = load_file(Path(first["checkpoint"]) / "model.safetensors")
    job = jobs.write_job(tmp_path / "heir", optimizer={"kind": "sgd", "lr": 0}, max_steps=1)
    for name in ("model.pt", "model.safetensors", "folder"):
        lockstep("export", tmp_path / "out", tmp_path / name)
        events = run(job, 1, "--fresh", "--init-from", name, cwd=tmp_path)
        assert events.finished["weights_hash"] == first["weights_hash"]

    flags = ("--fresh", "--set", "model.classes=7", "--init-from", tmp_path / "model.pt")
    final = run(job, 2, *flags, "--init-skip", "head").finished["checkpoint"]
    weights = load_file(Path(final) / "model.safetensors")
    assert weights["head.bias"].shape == (7,)
    head = ("head.weight", "head.bias")
    torch.testing.assert_close(without(weights, *head), without(trained, *head), rtol=0, atol=0)

    for name, contents, complaint in [
        ("cut.pt", (tmp_path / "model.pt").read_bytes()[:-99], "it is damaged"),
        ("code.pt", trained | {"x": MakesAFolder()}, "is no plain dict of tensors"),
        ("cut.safetensors", (tmp_path / "model.safetensors").read_bytes()[:-1], "is cut short"),
        ("model.onnx", b"", "cannot tell the format"),
    ]:
        source = write(tmp_path / name, contents)
        assert complaint in refusal("run", job, "-w", 1, "--json", "--fresh", "--init-from", source)
    assert "No such file" in refusal("run", job, "-w", 1, "--fresh", "--init-from", "absent.pt")
    assert "needs an init_from" in refusal("run", job, "--init-skip", "head")
