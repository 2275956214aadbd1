"""`lockstep run`: its output, its checkpoints, and stopping and resuming."""

import gzip
import json
import os
import pty
import shutil
import signal
import struct
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from harness.cli import lockstep, refusal, run
from harness.jobs import contents, write_job
from harness.processes import is_alive, kill
from harness.programs import BUILD, ROOT, Program, environment, until

NOISY = {"kind": "mlp", "hidden": [16], "classes": 4, "batch_norm": True, "dropout": 0.2}


def start(job, workers=2):
    return Program("lockstep", "run", job, "--workers", workers, "--json")


@pytest.mark.real_processes
def test_events_have_the_documented_shape(tmp_path):
    events = run(write_job(tmp_path, checkpoint={"dir": "out", "every_steps": 4, "keep": 2}), 2)
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    assert len({event["job"] for event in events}) == 1
    (generation,) = events.of("generation")
    assert [sorted(member) for member in generation["members"]] == [["node", "pid", "rank"]] * 2
    steps = [(e["generation"], e["step"], e["epoch"], e["world_size"]) for e in events.of("step")]
    assert steps == [(1, step, (step - 1) // 10, 2) for step in range(1, 21)]
    times = events.values("step", "time")
    assert times == sorted(times)
    assert [(e["epoch"], e["samples"]) for e in events.of("epoch")] == [(0, 240), (1, 240)]
    assert events.of("epoch")[1]["eval"]["accuracy"] > 0.9

    paths = events.values("checkpoint", "path")
    assert events.values("checkpoint", "step")[0] == 4
    assert sorted(map(str, (tmp_path / "out").iterdir())) == sorted(paths[-2:])
    finished = events.finished
    assert (finished["state"], finished["step"], finished["checkpoint"]) == (
        "succeeded",
        20,
        paths[-1],
    )
    checksum = subprocess.check_output(
        ["xxhsum", "-H2", f"{paths[-1]}/model.safetensors"], text=True
    )
    assert checksum.split()[0] == finished["weights_hash"]


def test_terminal_gets_a_live_bar(tmp_path):
    ours, theirs = pty.openpty()
    command = [BUILD / "bin/lockstep", "run", write_job(tmp_path, epochs=20)]
    with subprocess.Popen(command, stdout=theirs, env=environment(TERM="xterm")) as process:
        os.close(theirs)
        screen = b""
        while b"succeeded" not in screen:
            screen += os.read(ours, 65536)
    os.close(ours)
    assert process.returncode == 0
    assert "█░" in screen.decode()
    assert b"\r\x1b[K" in screen


@pytest.mark.real_processes
def test_ctrl_c_saves_and_the_same_command_resumes(tmp_path):
    job = write_job(tmp_path, model=NOISY, epochs=10**6)
    with start(job) as first:
        first.event("step", lambda e: e["step"] >= 13)
        first.signal(signal.SIGINT)
        assert first.wait() == 130
    stopped = first.events()
    last = stopped.finished["step"]
    assert stopped.finished["state"] == "cancelled"
    assert stopped.values("checkpoint", "step")[-1] == stopped.values("step", "step")[-1] == last
    assert not any(is_alive(member["pid"]) for member in stopped.of("generation")[0]["members"])

    limit = ("--set", f"max_steps={last + 15}")
    resumed = run(job, 2, *limit)
    assert resumed.values("step", "step") == list(range(last + 1, last + 16))
    undisturbed = run(job, 2, *limit, "--set", "checkpoint.dir=other")
    assert resumed.finished["weights_hash"] == undisturbed.finished["weights_hash"]


@pytest.mark.slow
@pytest.mark.real_processes
def test_job_outlasts_a_long_ctrl_z(tmp_path):
    with start(write_job(tmp_path, epochs=10**6)) as running:
        running.event("step")
        running.signal_all(signal.SIGSTOP)
        time.sleep(21)  # Past the deadline of the command's calls.
        woken = time.time()
        running.signal_all(signal.SIGCONT)
        running.event("step", lambda step: step["time"] > woken + 1)
        running.signal(signal.SIGINT)
        assert running.wait() == 130


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 2)])
def test_resume_in_mid_epoch_on_another_number_of_trainers(tmp_path, before, after):
    optimizer = {"kind": "sgd", "lr": 0.1, "momentum": 0.9}
    job = write_job(tmp_path, model=NOISY, optimizer=optimizer, recut=False)
    expected = run(job, 1, "--set", "checkpoint.dir=other")
    run(job, before, "--set", "max_steps=13")
    resumed = run(job, after)
    assert resumed.values("resumed", "step") == [13]
    assert resumed.values("step", "loss") == pytest.approx(
        expected.values("step", "loss")[13:], rel=1e-4
    )
    assert resumed.values("epoch", "samples") == [240]


def test_finished_job_is_not_trained_again_but_can_be_extended_and_moved(tmp_path):
    first = run(write_job(tmp_path / "here"), 1)
    job = (tmp_path / "here").rename(tmp_path / "there") / "job.yaml"
    before = contents(job.parent)
    again = run(job, 2)
    assert (again.of("step"), again.finished["step"]) == ([], 20)
    assert again.finished["weights_hash"] == first.finished["weights_hash"]
    assert contents(job.parent) == before
    longer = run(job, 1, "--set", "epochs=3", "--set", "micro_batch=12")
    assert longer.values("step", "step") == list(range(21, 31))
    assert longer.values("epoch", "epoch") == [2]


def test_fresh_starts_over_and_destroys_nothing(tmp_path):
    job = write_job(tmp_path, checkpoint={"dir": "out", "every_steps": 2, "keep": 1})
    run(job, 1)
    before = contents(tmp_path / "out")
    changes = ("--set", "seed=1", "--set", "max_steps=5")
    assert run(job, 1, "--fresh", *changes).values("step", "step") == [1, 2, 3, 4, 5]
    assert run(job, 1, *changes, "--set", "max_steps=6").values("step", "step") == [6]
    assert before.items() <= contents(tmp_path / "out").items()


def test_damaged_checkpoint_is_passed_over_with_a_warning_and_none_good_is_an_error(tmp_path):
    def damage(folder):
        with (Path(folder) / "optimizer.safetensors").open("r+b") as file:
            file.seek(-3, os.SEEK_END)
            file.write(b"bad")

    job = write_job(tmp_path, checkpoint={"dir": "out", "every_steps": 7})
    first = run(job, 1)
    damage(first.finished["checkpoint"])
    second = run(job, 1)
    assert first.finished["checkpoint"] in second.values("warning", "message")[0]
    assert second.values("resumed", "path") == [first.values("checkpoint", "path")[-2]]
    assert second.finished["weights_hash"] == first.finished["weights_hash"]

    for folder in (tmp_path / "out").iterdir():
        damage(folder)
    assert "no older one is whole; pass --fresh" in refusal("run", job)


def test_checkpoint_of_format_version_1_still_resumes(tmp_path):
    shutil.copytree(ROOT / "tests/data/format-1/job", tmp_path, dirs_exist_ok=True)
    events = run(tmp_path / "job.yaml", 1, "--set", "max_steps=4")
    assert events.values("resumed", "step") == [3]
    expected = json.loads((tmp_path / "next-loss.json").read_text())
    assert events.values("step", "loss") == [pytest.approx(expected, rel=1e-4)]


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.real_processes
def test_killed_trainer_is_replaced(tmp_path, workers):
    job = write_job(tmp_path, epochs=10**6, checkpoint={"dir": "out", "every_steps": 10})
    with start(job, workers) as running:
        saved = running.event("checkpoint")
        kill(running.event("generation")["members"][0])
        whole = running.event("generation", lambda e: len(e["members"]) == workers, after=saved)
        assert running.event("step", after=whole)["step"] == whole["step"] + 1 > 10


@pytest.mark.real_processes
def test_killing_the_cli_leaves_no_process(tmp_path):
    env = environment(TMPDIR=str(tmp_path))
    with Program(
        "lockstep", "run", write_job(tmp_path, epochs=10**6), "--json", env=env
    ) as running:
        members = running.event("generation")["members"]
    until(lambda: not any(is_alive(member["pid"]) for member in members))


def as_idx(array, code):
    header = struct.pack(f">2xBB{array.ndim}I", code, array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def test_every_data_format_gives_the_same_run(tmp_path):
    folder = tmp_path / "mes données 2"
    job = write_job(folder, max_steps=3)
    job.write_bytes(
        b"\xef\xbb\xbf" + job.read_bytes().replace(b"\n", b"\r\n").replace(b"0.01", b"1e-2")
    )
    expected = run(job, 1).finished["weights_hash"]

    x, y = np.load(folder / "x.npy"), np.load(folder / "y.npy")
    scaled = x.astype(np.float32) / 255
    whole = as_idx(x, 0x08)
    np.save(folder / "a.npy", np.asfortranarray(x))
    np.save(folder / "b.npy", y.astype(">u2").reshape(-1, 1))
    np.save(folder / "c.npy", scaled.astype(np.float64).reshape(-1, 64))
    files = {
        "é x": whole,
        "y idx": as_idx(y.astype(np.int32), 0x0C),
        "two.gz": gzip.compress(whole[:999]) + gzip.compress(whole[999:]),
        "misnamed.gz": as_idx(scaled, 0x0D),
        "y.npy.gz": gzip.compress((folder / "y.npy").read_bytes()),
    }
    for name, data in files.items():
        (folder / name).write_bytes(data)
    pairs = [
        ("é x", "y idx"),
        ("two.gz", "y.npy.gz"),
        ("misnamed.gz", "y.npy"),
        ("a.npy", "b.npy"),
        ("c.npy", "y.npy"),
    ]
    for inputs, targets in pairs:
        data = json.dumps({"train": {"inputs": inputs, "targets": targets}}, ensure_ascii=False)
        assert run(job, 1, "--fresh", "--set", f"data={data}").finished["weights_hash"] == expected


def test_export_finds_a_step_and_overwrites_nothing_unasked(tmp_path):
    job = write_job(tmp_path, checkpoint={"dir": "out", "every_steps": 7})
    first = run(job, 1).of("checkpoint")[0]
    output = tmp_path / "new folder/model.safetensors"
    lockstep("export", job, output, "--step", 7)
    assert output.read_bytes() == (Path(first["path"]) / "model.safetensors").read_bytes()
    assert safetensors.numpy.load_file(output)["head.weight"].shape == (4, 16)

    before = output.read_bytes()
    assert "--force" in refusal("export", job, output)
    assert "choose from 20" in refusal("export", job, output, "--force", "--step", 8)
    assert ".safetensors or .pt" in refusal("export", job, tmp_path / "model.onnx")
    assert output.read_bytes() == before
    lockstep("export", job, output, "--force")
    assert output.read_bytes() != before


@pytest.mark.parametrize(
    "example", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda p: p.stem
)
def test_examples_train(tmp_path, example):
    flags = ["max_steps=12", "schedule=null", "data.eval=null", f"checkpoint.dir={tmp_path}"]
    losses = run(example, 2, *(f"--set={flag}" for flag in flags)).values("step", "loss")
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.slow
def test_cnn_example_reaches_91_percent(tmp_path):
    events = run(ROOT / "examples/fashion-cnn.yaml", 2, "--set", f"checkpoint.dir={tmp_path}")
    assert events.of("epoch")[-1]["eval"]["accuracy"] >= 0.91
