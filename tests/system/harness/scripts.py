"""Writes small Python trainers as jobs."""

import json
import textwrap

from .programs import Program, program_path

PRELUDE = """\
import os, signal, sys, time
from pathlib import Path
import torch
from torch import nn
import lockstep

def first_to(name):
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True

def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.01)

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def start(width=4, samples=24, **options):
    global model, optimizer, data
    torch.manual_seed(0)
    model = nn.Linear(4, width)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    data = torch.randn(samples, 4)
    return lockstep.Run(model, optimizer, data, global_batch=6, micro_batch=2, **options)

def loss(batch):
    return model(batch).square().mean()
"""


def write_job(folder, body, **keys):
    """Writes train.py, which is PRELUDE and then `body`, and a job file for it."""
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(PRELUDE + textwrap.dedent(body))
    job = {
        "command": [program_path("python"), "train.py"],
        "working_dir": ".",
        "checkpoint": {"dir": "out"},
    } | keys
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def run(folder, trainers, script, *arguments, cluster=None, **keys):
    """Runs a script in `folder`, and returns the job's events however it ends.

    By default the job needs all its trainers. Without a `cluster`, it uses `lockstep run`.
    """
    job = {
        "command": [program_path("python"), *map(str, (script, *arguments))],
        "working_dir": ".",
        "recovery": "in_place",
        "checkpoint": {"dir": "out", "every_steps": 0} | keys.pop("checkpoint", {}),
        "workers": {"min": trainers, "max": trainers, "take_all": True} | keys.pop("workers", {}),
    }
    file = folder / "job.yaml"
    file.write_text(json.dumps(job | keys))
    with (
        cluster.watch(cluster.submit(file))
        if cluster
        else Program("lockstep", "run", file, "--workers", trainers, "--json")
    ) as running:
        running.wait()
        return running.events()
