"""Bad input gets one line that names the cause and the fix, and changes nothing."""

import gzip
import socket
import subprocess

import numpy as np
import pytest
from harness.cli import refusal, run
from harness.jobs import contents, write_job
from harness.programs import BUILD, TIMEOUT, environment


def refused_run(job, *flags):
    before = contents(job.parent)
    line = refusal("run", job, "--workers", 2, *flags)
    assert contents(job.parent) == before
    return line


def test_unknown_key(tmp_path):
    job = write_job(tmp_path, max_step=3)
    assert (
        refused_run(job) == f"lockstep: {job}:9: unknown key 'max_step'; did you mean 'max_steps'?"
    )


def test_micro_batch_that_does_not_divide(tmp_path):
    assert (
        "job.yaml:7: micro_batch 7 does not divide global_batch 24; use a divisor, such as 6"
        in refused_run(write_job(tmp_path, micro_batch=7))
    )


def test_missing_job_file(tmp_path):
    assert "No such file" in refusal("run", tmp_path / "nothing.yaml")


def set_label(folder, label):
    labels = np.load(folder / "y.npy").astype(float)
    labels[17] = label
    np.save(folder / "y.npy", labels)


def rewrite(path, change):
    path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda f: (f / "x.npy").unlink(), "x.npy: No such file or directory; correct the path"),
        (lambda f: rewrite(f / "x.npy", lambda b: b[:-9]), "x.npy is cut short"),
        (lambda f: rewrite(f / "x.npy", lambda b: b[:30]), "x.npy is cut short"),
        (lambda f: rewrite(f / "x.npy", lambda b: gzip.compress(b)[:-9]), "x.npy is cut short"),
        (lambda f: rewrite(f / "x.npy", lambda b: b + b"!"), "x.npy is too long"),
        (lambda f: rewrite(f / "x.npy", lambda _: b""), "x.npy is empty"),
        (lambda f: rewrite(f / "x.npy", lambda _: b"<html>404"), "neither an IDX nor a .npy"),
        (lambda f: np.save(f / "y.npy", np.zeros(239, int)), "has 240 samples, but"),
        (lambda f: np.save(f / "y.npy", np.zeros((240, 4))), "one class number per sample"),
        (lambda f: np.save(f / "y.npy", np.array(["a"] * 240)), "does not hold plain numbers"),
        (lambda f: set_label(f, 4), "sample 17 the label 4, but the model's classes are 0 to 3"),
        (lambda f: set_label(f, -1), "sample 17 the label -1"),
        (lambda f: set_label(f, np.nan), "sample 17 the label nan"),
    ],
)
def test_spoilt_data(tmp_path, spoil, complaint):
    job = write_job(tmp_path)
    spoil(tmp_path)
    line = refused_run(job)
    assert complaint in line
    assert line.startswith("lockstep: data.train")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ("data.eval.inputs=wide.npy", "data.eval has samples of 8x9, but data.train of 8x8"),
        ("model={kind: cnn, channels: [2, 2, 2, 2]}", "too small to be halved"),
        ("checkpoint.dir=x.npy/out", "x.npy/out"),
        ("model.hidden=[1000000000, 1000000000]", "make it smaller"),
    ],
)
def test_job_that_does_not_fit_its_files(tmp_path, change, complaint):
    job = write_job(tmp_path)
    np.save(tmp_path / "wide.npy", np.zeros((240, 8, 9)))
    assert complaint in refused_run(job, "--set", change)


def test_checkpoint_folder_of_a_different_job(tmp_path):
    job = write_job(tmp_path)
    run(job, 1)
    np.save(tmp_path / "other.npy", np.load(tmp_path / "x.npy")[::-1])
    for change, difference in {
        "seed=1": "seed is 1, not 0",
        "name=other": "name is other, not small",
        "optimizer.lr=0.5": "optimizer.lr is 0.5, not 0.01",
        "model.hidden=[8]": "model.hidden is [8], not [16]",
        "data.train.inputs=other.npy": "data.train.inputs is U8[240, 8, 8] with hash",
    }.items():
        line = refused_run(job, "--set", change)
        assert difference in line
        assert "different job" in line
        assert "--fresh" in line


def test_command_that_does_not_exist(tmp_path):
    (tmp_path / "job.yaml").write_text("command: [./trian]\n")
    assert "cannot run './trian': No such file" in refused_run(tmp_path / "job.yaml")


@pytest.fixture
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


@pytest.mark.parametrize("command", ["submit", "status", "watch", "logs", "cancel"])
def test_unreachable_coordinator(tmp_path, closed_port, command):
    job = write_job(tmp_path) if command == "submit" else "job"
    line = refusal(command, job, statuses=[3], env=environment(LOCKSTEP_COORDINATOR=closed_port))
    assert f"cannot reach a coordinator at {closed_port}; start lockstep-coordinator" in line


def daemon_refusal(name, *arguments):
    command = [BUILD / "bin" / name, *arguments]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=TIMEOUT, env=environment(), check=False
    )
    assert result.returncode in (1, 2)
    (line,) = result.stderr.splitlines()
    return line


def test_worker_gives_up_on_a_coordinator_that_never_comes(closed_port):
    line = daemon_refusal(
        "lockstep-worker", "--coordinator", closed_port, "--connect-timeout", "0.2"
    )
    assert f"cannot reach a coordinator at {closed_port}" in line


def test_coordinator_stays_on_loopback_unless_told(tmp_path):
    state = tmp_path / "state"
    assert "--insecure" in daemon_refusal(
        "lockstep-coordinator", "--listen", "0.0.0.0:0", "--state-dir", state
    )
    assert not state.exists()


def test_coordinator_on_a_port_that_is_taken(tmp_path, cluster):
    line = daemon_refusal(
        "lockstep-coordinator", "--listen", cluster.address, "--state-dir", tmp_path / "second"
    )
    assert "Address already in use" in line


def test_unknown_job_and_bad_flags(cluster):
    assert "no job has the id or name 'x'" in refusal(
        "status", "x", "--coordinator", cluster.address
    )
    assert "HOST:PORT" in refusal("status", "--coordinator", "localhost")
    assert "--workers" in refusal("run", "job.yaml", "--workers", "0")


def test_endless_job_file_is_refused_and_its_name_stays_on_one_line(tmp_path):
    with (tmp_path / "a\nb.yaml").open("w") as file:
        file.truncate(2 << 20)
    assert "a\\nb.yaml has more than 1 MiB" in refusal("run", "a\nb.yaml", cwd=tmp_path)
    assert "more than 1 MiB" in refusal("run", "/dev/zero")
