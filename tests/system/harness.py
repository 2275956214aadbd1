"""What the system tests share, beyond the programs that bench/programs.py starts."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
from programs import BUILD, TIMEOUT, Events, environment


def lockstep(*arguments, check=True, cwd=None, env=None):
    result = subprocess.run(
        [BUILD / "bin/lockstep", *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        cwd=cwd,
        env=env or environment(),
        check=False,
    )
    assert not check or result.returncode == 0, result.stdout[-2000:] + result.stderr
    return result


def refusal(*arguments, statuses=(1, 2), **options):
    """The one line with which the command fails."""
    result = lockstep(*arguments, check=False, **options)
    assert result.returncode in statuses, result.stderr
    (line,) = result.stderr.splitlines()
    return line


def until(condition):
    """Polls for what no program announces."""
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def run(job, workers, *flags, **options):
    result = lockstep("run", job, "--workers", workers, "--json", *flags, **options)
    return Events.parse(result.stdout.splitlines())


def kill(member, number=signal.SIGKILL):
    """Signals a trainer that one of this test's workers started."""
    os.kill(member["pid"], number)


def write_job(folder, **keys):
    """A small job on data in `folder`: 240 images of 8x8 whose brightest quarter is their class."""
    folder.mkdir(exist_ok=True)
    if not (folder / "x.npy").exists():
        random = np.random.default_rng(0)
        labels = random.integers(0, 4, 240)
        images = random.integers(0, 128, (240, 8, 8), dtype=np.uint8)
        for image, label in zip(images, labels, strict=True):
            image[label // 2 * 4 :, label % 2 * 4 :][:4, :4] += 100
        np.save(folder / "x.npy", images)
        np.save(folder / "y.npy", labels)
    files = {"inputs": "x.npy", "targets": "y.npy"}
    job = {
        "name": "small",
        "model": {"kind": "mlp", "hidden": [16], "classes": 4},
        "data": {"train": files, "eval": files},
        "optimizer": {"lr": 0.01},
        "epochs": 2,
        "global_batch": 24,
        "micro_batch": 6,
        "checkpoint": {"dir": "out"},
    } | keys
    path = folder / "job.yaml"
    path.write_text("".join(f"{key}: {json.dumps(value)}\n" for key, value in job.items()))
    return path


def command_job(folder, *command, **keys):
    path = folder / "command.yaml"
    path.write_text(json.dumps({"command": command, **keys}))
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
