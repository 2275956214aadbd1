"""Writes small Python trainers as jobs."""

import json
import sys
import textwrap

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


def write_job(folder, body, forks=None, **keys):
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(PRELUDE + textwrap.dedent(body))
    job = {
        "command": forks.command("train.py") if forks else [sys.executable, "train.py"],
        "working_dir": ".",
        "checkpoint": {"dir": "out"},
    } | keys
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"
