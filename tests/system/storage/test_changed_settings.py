"""Jobs that resume with other settings equal plain PyTorch that makes the same change."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import ddp_reference, jobs, scripts
from harness.cli import refusal, run
from harness.programs import ROOT, environment, program_path, until
from reference_models import Classifier, cross_entropy
from safetensors.torch import load_file
from torch import nn


def order_of(epoch, samples, seed=0):
    return torch.randperm(samples, generator=torch.Generator().manual_seed(seed + epoch))


def manifest_of(events):
    return json.loads((Path(events.finished["checkpoint"]) / "manifest.json").read_text())


def weights_of(events):
    return load_file(Path(events.finished["checkpoint"]) / "model.safetensors")


def changes_in(record):
    return {(each["step"], each["name"]): (each["before"], each["after"]) for each in record}


def test_built_in_job_changes_its_rate_batch_and_data_and_then_needs_no_flag(tmp_path):
    job = jobs.write_job(tmp_path, epochs=3, optimizer={"kind": "adamw", "lr": 0.01})
    run(job, 1, "--set", "max_steps=13")
    second = ["--set", "optimizer.lr=0.002", "--set", "global_batch=36"]
    second += ["--set", "schedule.kind=cosine"]
    stored = jobs.contents(tmp_path / "out")
    line = refusal("run", job, "-w", 1, "--json", *second)
    assert "global_batch is 36, not 24; optimizer.lr is 0.002, not 0.01" in line
    assert "pass --allow-changes or set the job key allow_changes" in line
    for fixed, complaint in {
        "model.hidden=[8]": "model.hidden is [8], not [16]",
        "optimizer.kind=sgd": "optimizer.kind is sgd, not adamw",
        "name=other": "name is other, not small",
    }.items():
        line = refusal("run", job, "-w", 1, "--json", "--allow-changes", "--set", fixed)
        assert complaint in line
        assert "a resume cannot change that" in line
    assert jobs.contents(tmp_path / "out") == stored

    second += ["--set", "schedule.total_steps=25"]
    changed = run(job, 2, *second, "--allow-changes", "--set", "max_steps=15")
    (event,) = changed.of("changed")
    assert changes_in(event["changes"])[13, "optimizer.lr"] == ("0.01", "0.002")
    assert changes_in(event["changes"])[13, "global_batch"] == ("24", "36")
    later = run(job, 3, *second, "--set", "max_steps=20")
    assert not later.of("changed")
    assert later.values("step", "samples") == [36, 36, 24, 36, 36]
    assert manifest_of(later)["changes"] == event["changes"]

    for name in "xy":
        np.save(tmp_path / f"{name}.npy", np.load(tmp_path / f"{name}.npy")[40:])
    last = run(job, 2, *second, "--set", "allow_changes=true")
    assert last.values("generation", "total_steps")[-1] == last.finished["step"] == 24
    assert {step for step, _ in changes_in(manifest_of(last)["changes"])} == {13, 20}
    assert "leaves no step for the changed settings" in refusal(
        "run", job, "-w", 1, "--json", "--allow-changes"
    )

    inputs, targets = ddp_reference.load_data(
        jobs.write_job(tmp_path / "whole").parent, {"model": {"kind": "mlp"}}
    ).tensors
    batches = [
        *order_of(0, 240).split(24),
        *order_of(1, 240)[:72].split(24),
        *order_of(1, 240)[72:].split(36),
        *order_of(2, 240)[:72].split(36),
        *(order_of(2, 200)[72:] + 40).split(36),
    ]
    torch.manual_seed(0)
    model = Classifier((64,), hidden=[16], classes=4)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for done, batch in enumerate(batches):
        if done >= 13:
            optimizer.param_groups[0]["lr"] = 0.001 * (1 + np.cos(np.pi * done / 25))
        optimizer.zero_grad()
        cross_entropy(model(inputs[batch]), targets[batch]).backward()
        optimizer.step()
    torch.testing.assert_close(weights_of(last), dict(model.state_dict()), rtol=1e-4, atol=1e-5)


SCRIPT = """
    lr, batch, end = eval(os.environ["SETTINGS"])
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    data = torch.randn(50, 4)
    run = lockstep.Run(model, optimizer, data, global_batch=batch, micro_batch=2, num_workers=0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3, eta_min=0.001)
    run.register("scheduler", scheduler)
    for epoch in run.epochs(3, max_steps=end):
        for step in epoch.steps(loss):
            optimizer.step()
            if Path(f"hold-{step.number}").exists():
                Path(f"at-{step.number}").touch()
                wait_for(f"go-{step.number}")
        if end is None or step.number < end:
            scheduler.step()
    """


def expected_of_script(change_at):
    """Trains with a rate of 0.1 and batches of 6, and after `change_at` with 0.02 and 8."""
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    data = torch.randn(50, 4)
    step = 0
    for epoch in range(3):
        left = order_of(epoch, 50)
        while len(left):
            lr, size = (0.1, 6) if step < change_at else (0.02, 8)
            cosine = (1 + np.cos(np.pi * epoch / 3)) / 2
            optimizer.param_groups[0]["lr"] = 0.001 + (lr - 0.001) * cosine
            optimizer.zero_grad()
            model(data[left[:size]]).square().mean().backward()
            optimizer.step()
            left, step = left[size:], step + 1
    return step, dict(model.state_dict())


def first_day(folder):
    job = scripts.write_job(folder, SCRIPT, checkpoint={"dir": "out", "every_steps": 5})
    run(job, 1, "--set", "env.SETTINGS=(0.1, 6, 12)")
    return job


SECOND_DAY = ("--set", "env.SETTINGS=(0.02, 8, None)", "--allow-changes")


@pytest.mark.parametrize("damaged", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_change_survives_a_rollback_a_join_and_a_restart_of_the_coordinator(
    tmp_path, cluster, damaged
):
    job = first_day(tmp_path)
    for step in (14, 15):
        (tmp_path / f"hold-{step}").touch()
    cluster.worker("a")
    sizes = ("--set", "workers.max=2", "--set", "workers.take_all=true")
    name = cluster.submit(job, *SECOND_DAY, *sizes)
    watch = cluster.watch(name)
    until((tmp_path / "at-14").exists)
    watch.event("step", lambda event: event["step"] == 13)
    # The job loses its state before it has saved, and goes back to the old settings' checkpoint.
    if damaged:
        next((tmp_path / "out").glob("*-step00000012-*/model.safetensors")).write_bytes(b"")
    (tmp_path / "hold-14").unlink()
    (pid,) = (member["pid"] for member in watch.event("generation")["members"])
    os.kill(pid, signal.SIGKILL)
    until((tmp_path / "at-15").exists)
    cluster.restart_coordinator()
    cluster.worker("b")
    until(lambda: "waiting for a seat" in str(cluster.status(name)["trainers"]))
    (tmp_path / "go-15").touch()
    assert watch.wait() == 0

    events = watch.events()
    change_at = 10 if damaged else 12
    steps, expected = expected_of_script(change_at)
    assert events.values("resumed", "step") == events.values("changed", "step") == [12, change_at]
    assert events.values("step", "world_size")[-1] == 2
    assert events.finished["step"] == cluster.status(name)["total_steps"] == steps
    assert events.values("epoch", "samples") == [50, 50]
    torch.testing.assert_close(weights_of(events), expected, rtol=1e-4, atol=1e-5)
    changes = changes_in(manifest_of(events)["changes"])
    del changes[change_at, "the hash of env"]
    assert changes == {
        (change_at, "global_batch"): ("6", "8"),
        (change_at, "optimizer.0.lr"): ("0.1", "0.02"),
        (change_at, "the current rate of optimizer.param_groups[0]"): ("0.07525", "0.01525"),
    }


def test_changed_command_is_recorded_without_its_secret(tmp_path):
    body = "for _ in start().steps(loss, max_steps=int(sys.argv[1])): optimizer.step()"
    scripts.write_job(tmp_path, body)
    scripts.run(tmp_path, 1, "train.py", 1, "--hf-token", "s3cret")
    events = scripts.run(tmp_path, 1, "train.py", 2, "--hf-token", "s3cret", allow_changes=True)
    assert "train.py 2 --hf-token ***" in str(events.of("changed"))
    assert "s3cret" not in str(events)


def test_job_goes_back_to_an_earlier_checkpoint_as_a_new_run(tmp_path):
    job = first_day(tmp_path)
    (earlier,) = (tmp_path / "out").glob("*-step00000005-*")
    stored = jobs.contents(tmp_path / "out")
    flags = (*SECOND_DAY, "--resume-from", earlier.relative_to(tmp_path))
    assert "pass --fresh to begin a new run there" in refusal(
        "run", job, "-w", 1, "--json", *flags, cwd=tmp_path
    )
    assert "give one of its checkpoints" in refusal(
        "run", job, "-w", 1, "--json", "--fresh", "--resume-from", tmp_path / "out", *SECOND_DAY
    )
    events = run(job, 2, "--fresh", *flags, cwd=tmp_path)
    assert events.values("resumed", "path") == [str(earlier)]
    torch.testing.assert_close(weights_of(events), expected_of_script(5)[1], rtol=1e-4, atol=1e-5)
    assert stored.items() <= jobs.contents(tmp_path / "out").items()
    assert not run(job, 1, *flags, cwd=tmp_path).of("step")


@pytest.mark.slow
@pytest.mark.parametrize("step", [7, 9, 18])
def test_reproducible_job_gives_the_same_bits_on_any_number_of_trainers(tmp_path, step):
    """The change comes within an epoch, or after its last step and before the code that follows."""
    body = SCRIPT.replace("num_workers=0", "num_workers=1, reproducible=True")
    job = scripts.write_job(
        tmp_path, body, checkpoint={"dir": "out", "every_steps": step, "keep": 9}
    )
    run(job, 1, "--set", "env.SETTINGS=(0.1, 6, 99)")
    (source,) = (
        path.parent
        for path in (tmp_path / "out").glob(f"*-step{step:08}-*/manifest.json")
        if not json.loads(path.read_text())["closed"]
    )
    flags = (*SECOND_DAY, "--resume-from", source)
    ends = [run(job, n, *flags, "--set", f"checkpoint.dir=out{n}") for n in (1, 2, 3)]
    assert len({events.finished["weights_hash"] for events in ends}) == 1
    steps, expected = expected_of_script(step)
    assert ends[2].values("step", "step") == list(range(step + 1, steps + 1))
    torch.testing.assert_close(weights_of(ends[2]), expected, rtol=1e-4, atol=1e-5)


def test_checkpoint_of_the_first_release_takes_a_new_rate(tmp_path):
    shutil.copytree(ROOT / "tests/data/first-release/python", tmp_path, dirs_exist_ok=True)
    script = tmp_path / "train.py"
    report = "open('rate', 'w').write(str(optimizer.param_groups[0]['lr']))\n"
    script.write_text(script.read_text().replace("lr=0.1", "lr=0.02") + report)
    env = environment(PATH=f"{Path(program_path('python')).parent}:{os.environ['PATH']}")
    events = run(tmp_path / "job.yaml", 1, "--set", "env.STEPS=6", "--allow-changes", env=env)
    assert events.values("step", "step") == [4, 5, 6]
    assert float((tmp_path / "rate").read_text()) == pytest.approx(0.02 * 0.9**6)
