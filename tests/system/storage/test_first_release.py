"""What the first release stored opens whole, and its jobs go on as plain PyTorch would."""

import contextlib
import os
import shutil
import sqlite3
import textwrap
from pathlib import Path

import pytest
import torch
from harness import ddp_reference
from harness.cli import lockstep, run
from harness.programs import ROOT, Cluster, environment, program_path
from reference_models import Classifier, cross_entropy
from safetensors.torch import load_file
from torch.utils.data import DataLoader, DistributedSampler

SAMPLES = ROOT / "tests/data/first-release"


def test_database_keeps_its_history_and_its_paused_job_resumes(tmp_path: Path) -> None:
    shutil.copytree(SAMPLES / "built-in", tmp_path, dirs_exist_ok=True)
    with contextlib.closing(sqlite3.connect(tmp_path / "state/lockstep.db")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (3,)
    with Cluster(tmp_path / "state") as cluster:
        jobs = [(job["name"], job["state"], job["step"]) for job in cluster.status()["jobs"]]
        assert jobs == [("ended", "succeeded", 4), ("paused", "paused", 2)]
        cluster.worker("a", prefix=["env", "-C", str(tmp_path)])
        cluster.cli("resume", "paused")
        watch = cluster.watch("paused")
        assert watch.wait() == 0
    events = watch.events()
    assert events.values("resumed", "step") == [2]
    assert events.values("step", "step") == list(range(1, 301))

    torch.manual_seed(0)
    model = Classifier((64,), hidden=[4], classes=4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    data = ddp_reference.load_data(tmp_path, {"model": {"kind": "mlp"}})
    sampler = DistributedSampler(data, num_replicas=1, rank=0)
    for epoch in range(100):
        sampler.set_epoch(epoch)
        for inputs, targets in DataLoader(data, batch_size=8, sampler=sampler):
            optimizer.zero_grad()
            cross_entropy(model(inputs), targets.long()).backward()
            optimizer.step()
    final = tmp_path / "out" / Path(events.finished["checkpoint"]).name / "model.safetensors"
    torch.testing.assert_close(load_file(final), dict(model.state_dict()), rtol=1e-3, atol=1e-4)


def test_script_resumes_in_its_old_order_though_a_new_run_would_compute_one(tmp_path: Path) -> None:
    shutil.copytree(SAMPLES / "python", tmp_path, dirs_exist_ok=True)
    # The script makes the reference too, since it has the model and the data.
    reference = """
        expected, optimizer, scheduler = build()
        order = torch.randperm(len(Waves()), generator=torch.Generator().manual_seed(5))
        losses = []
        for indices in order[:48].view(6, 8).tolist():
            optimizer.zero_grad()
            value = loss(expected, torch.stack([Waves()[index] for index in indices]))
            value.backward()
            optimizer.step()
            scheduler.step()
            losses.append(value.item())
        outcome = [model.state_dict(), run.values["losses"], expected.state_dict(), losses]
        torch.save(outcome, "outcome.pt")
        """
    with (tmp_path / "train.py").open("a") as script:
        script.write(textwrap.dedent(reference))
    # The stored job's command says `python`.
    env = environment(PATH=f"{Path(program_path('python')).parent}:{os.environ['PATH']}")
    events = run(tmp_path / "job.yaml", 1, "--set", "env.STEPS=6", env=env)
    assert events.values("step", "step") == [4, 5, 6]
    weights, losses, expected_weights, expected_losses = torch.load(tmp_path / "outcome.pt")
    assert losses == pytest.approx(expected_losses, rel=1e-4)
    torch.testing.assert_close(weights, expected_weights, rtol=1e-3, atol=1e-4)

    lockstep("export", tmp_path / "out", tmp_path / "best", "--tag", "best")
    assert (tmp_path / "best/note.txt").read_text() == "of step 2"
