"""The scripts in examples/, at a small size."""

import difflib
import runpy
import subprocess
import sys

import pytest
import torch
import workloads
from harness import chaos
from harness.cli import lockstep, run
from harness.programs import BUILD, ROOT, environment, free_port, program_path
from harness.recipes import disturb

EXAMPLES = ROOT / "examples"
PRETRAIN = [
    EXAMPLES / "pretrain.py",
    workloads.TEXT,
    "--layers=1",
    "--width=32",
    "--steps=30",
    "--evaluate-every=15",
]


def test_resnet(tmp_path, cluster):
    recipe = (EXAMPLES / "resnet.py", "--limit=1000", "--width=4", "--epochs=3")
    events = disturb(tmp_path, cluster, *recipe)
    logged = events.values("metrics", "values")
    assert [figures["lr"] for figures in logged] == pytest.approx([0.1, 0.1, 0.02])
    assert logged[-1]["train_accuracy"] > 0.3

    lockstep("export", tmp_path / "disturbed/job.yaml", tmp_path / "best.pt", "--tag", "best")
    example = runpy.run_path(recipe[0])
    model, test = (
        example["resnet"](4).eval(),
        example["Images"](workloads.DATA, "t10k", 1000, False),
    )
    model.load_state_dict(torch.load(tmp_path / "best.pt"))
    accuracy = (model(test.images / 255).argmax(1) == test.labels).float().mean().item()
    assert accuracy == pytest.approx(
        max(s["accuracy"] for s in events.values("eval", "scores")), abs=0.002
    )


def assert_same_on_three_trainers(folder, events):
    again = run(folder / "undisturbed/job.yaml", 3, "--fresh", "--set", "workers.min=3")
    assert again.values("step", "world_size")[-1] == 3
    chaos.assert_same_run(again, events)


def test_gan(tmp_path, cluster):
    recipe = (EXAMPLES / "gan.py", "--limit=400", "--width=4", "--epochs=2")
    events = disturb(tmp_path, cluster, *recipe)
    assert_same_on_three_trainers(tmp_path, events)
    losses = [metrics["discriminator"] for metrics in events.values("step", "metrics")]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("fp16", [pytest.param(False, marks=pytest.mark.slow), True])
def test_clip(tmp_path, cluster, fp16):
    recipe = [EXAMPLES / "clip.py", "--limit=1000", "--width=16", "--epochs=2"] + ["--fp16"] * fp16
    events = disturb(tmp_path, cluster, *recipe)
    assert_same_on_three_trainers(tmp_path, events)

    example = runpy.run_path(recipe[0])
    torch.manual_seed(0)
    model, halves = example["TwoTowers"](16), example["read_halves"](workloads.DATA, 1000)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", enabled=fp16)
    sampler, losses = torch.utils.data.DistributedSampler(halves, 1, 0), []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for batch in halves[list(sampler)].split(example["GLOBAL_BATCH"]):
            with torch.autocast("cpu", torch.float16, enabled=fp16):
                features = model(batch)
            loss = model.loss(features).value
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.item())
    tolerance = 1e-3 if fp16 else 1e-5
    assert events.values("step", "loss") == pytest.approx(losses, rel=tolerance)
    lockstep("export", tmp_path / "disturbed/job.yaml", tmp_path / "clip.pt")
    torch.testing.assert_close(
        torch.load(tmp_path / "clip.pt"), model.state_dict(), atol=tolerance, rtol=0
    )


def test_pretraining(tmp_path, cluster):
    events = disturb(tmp_path, cluster, *PRETRAIN)
    assert [(e["name"], e["step"]) for e in events.of("eval")] == [
        (name, step) for step in (15, 30) for name in ("train", "validation")
    ]
    losses = events.values("step", "loss")
    assert losses[-1] < losses[0] - 1


@pytest.mark.slow
@pytest.mark.real_processes
def test_joiners_compilation_pauses_nobody(tmp_path, cluster):
    disturb(tmp_path, cluster, *PRETRAIN, "--compile")
    # The survivor did a step while the joiner was in the compiler, to which that never went back.
    folder = tmp_path / "disturbed"
    assert (folder / "joiner-compiles").exists()
    assert (
        (folder / "graphs-at-first-step").read_text()
        == (folder / "graphs-at-end").read_text()
        != "0"
    )


@pytest.mark.slow
@pytest.mark.real_processes
def test_finetuning(tmp_path, cluster):
    """It installs transformers from PyPI, and downloads the model."""
    python = BUILD / "transformers/bin/python"
    subprocess.check_call(
        [sys.executable, "-m", "venv", "--system-site-packages", python.parents[1]]
    )
    subprocess.check_call([python, "-m", "pip", "install", "--quiet", "transformers>=5,<6"])
    paragraphs = workloads.TEXT.read_text().split("\n\n")[:70]
    (tmp_path / "text").write_text("\n\n".join(paragraphs))
    recipe = (EXAMPLES / "finetune.py", tmp_path / "text", "--epochs=2", "--max-tokens=48")
    events = disturb(tmp_path, cluster, *recipe, python=python)

    lockstep("export", tmp_path / "disturbed/job.yaml", tmp_path / "tuned", "--tag", "best")
    program = """if True:
        import sys, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
        tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
        total = tokens = 0
        for text in sys.argv[2:]:
            ids = tokenizer(text + tokenizer.eos_token, return_tensors="pt").input_ids[:, :48]
            total += model(ids, labels=ids).loss.item() * (ids.numel() - 1)
            tokens += ids.numel() - 1
        print(total / tokens)"""
    loss = subprocess.check_output([python, "-c", program, tmp_path / "tuned", *paragraphs[63:]])
    assert float(loss) == pytest.approx(
        min(s["loss"] for s in events.values("eval", "scores")), rel=1e-4
    )


def test_textbook_script_trains_as_its_ddp_twin(tmp_path):
    env = environment(GLOO_SOCKET_IFNAME="lo", PYTHON_EXEC=program_path("python"))
    script = EXAMPLES / "textbook_run.py"
    lockstep("run", "--workers", 2, script, 2, "ours.pt", cwd=tmp_path, env=env)
    torchrun = [
        program_path("python"),
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        f"--master-port={free_port()}",
    ]
    subprocess.check_call(
        [*torchrun, EXAMPLES / "textbook_ddp.py", "2", "theirs.pt"],
        cwd=tmp_path,
        env=env,
    )
    torch.testing.assert_close(torch.load(tmp_path / "ours.pt"), torch.load(tmp_path / "theirs.pt"))


def test_docs_show_the_true_difference_between_the_twins():
    twins = [(EXAMPLES / f"textbook_{name}.py").read_text().splitlines() for name in ("ddp", "run")]
    changes = [line for line in difflib.unified_diff(*twins, n=0) if line[0] in "+-"][2:]
    shown = (ROOT / "docs/python.md").read_text().split("```diff\n")[1].split("```")[0].splitlines()

    def code(lines):
        return [line for line in lines if line[:1] in "+-" and line[1:] and "import" not in line]

    assert code(shown) == code(changes)
