"""probe_trainer.cc on the Python module. It needs libprobe_faults.so in LD_PRELOAD."""

import ctypes
import json
import os
import random
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import lockstep

END = 2**31 - 1
settings = json.loads(Path("probe.json").read_text())
faults = ctypes.CDLL(None)
faults.ProbeReachThrows.restype = ctypes.c_bool


def note(**observation):
    faults.ProbeNote(json.dumps(observation).replace("NaN", "null").encode())


def reach(point):
    if faults.ProbeReachThrows(point.encode()):
        raise RuntimeError(f"the probe gave up at {point}")


def draw():
    return torch.rand(()).item() + random.random() + np.random.rand()


class Data:
    def __init__(self, limit=None):
        self.x, self.y = (
            torch.from_numpy(np.load("x.npy"))[:limit],
            torch.from_numpy(np.load("y.npy")),
        )

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + (0.1 * draw() if settings.get("noisy") else 0), self.y[index], index


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.rare, self.never = (nn.Linear(4, 3) for _ in range(3))
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        marked = x.max() > 100
        x = x.flatten(0, 1).clamp_max(5)
        if settings.get("noisy"):
            x = F.dropout(self.norm(x), 0.25, self.training)
        return self.trunk(x) + self.rare(x) if marked else self.trunk(x)


def loss(batch):
    x, y, ids = batch
    drawn = draw()
    if not settings.get("quiet"):
        note(**{"trained" if model.training else "evaluated": ids.tolist()}, random=drawn)
    reach("forward" if model.training else "evaluation")
    scores = model(x)
    if model.training:
        time.sleep(settings.get("forward_microseconds", 0) / 1e6)
        scores.register_hook(lambda _: reach("backward"))
    value = F.cross_entropy(scores, y.flatten())
    return lockstep.Loss(value, weight=(y >= 0).sum(), metrics={"id": ids.float().mean()})


test = Data(settings.get("eval_samples", 10))
torch.manual_seed(settings.get("weights_seed", os.getpid()))
model = Model().to(lockstep.device())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=settings.get("momentum", 0))
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
# Like the C++ probe, it is recut unless a test says otherwise.
settings.setdefault("recut", True)
options = {
    "global_batch",
    "micro_batch",
    "seed",
    "shuffle",
    "drop_last",
    "reproducible",
    "recut",
} & settings.keys()
run = lockstep.Run(
    model, optimizer, Data(), state={"rate": scheduler}, **{key: settings[key] for key in options}
)

epochs = settings.get("epochs", 1)
for epoch in run.epochs(epochs, max_steps=settings.get("max_steps")):
    reach("before_steps")
    for step in epoch.steps(loss):
        faults.ProbeSetStep(ctypes.c_int64(step.number))
        reach("body")
        if "clip" in settings:
            nn.utils.clip_grad_norm_(model.parameters(), settings["clip"])
        if not settings.get("quiet"):
            gradients = {
                name: None if p.grad is None else p.grad.flatten().tolist()
                for name, p in model.named_parameters()
            }
            note(step=step.number, gradients=gradients)
        optimizer.step()
        run.log(drawn=draw())
        if step.number % settings.get("evaluate_every", END) == 0:
            run.evaluate(test, loss, name="interim")
        if step.number == settings.get("break_at"):
            break
    reach("after_steps")
    note(epoch=epoch.number, scores=run.evaluate(test, loss))
    scheduler.step()
    if epoch.number + 1 == epochs:
        faults.ProbeSetStep(ctypes.c_int64(END))
reach("after_loop")
note(weights=model.trunk.weight.flatten().tolist(), scores=run.evaluate(test, loss, name="final"))
