"""Trains with all of torch.optim's optimizers and many schedulers, and keeps changing the model.

usage: zoo_trainer.py STEPS [STEP_AT_WHICH_ONE_TRAINER_DIES]
"""

import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

import lockstep


class Counting(nn.Linear):
    epochs = 0

    def get_extra_state(self):
        return {"epochs": self.epochs}

    def set_extra_state(self, state):
        self.epochs = state["epochs"]

    def forward(self, x):
        return super().forward(x) / (1 + self.epochs)


class Ageing:
    """A data set that is part of the state."""

    points = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
    age = 0

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return self.points[index] / (1 + self.age)

    def state_dict(self):
        return {"age": self.age}

    def load_state_dict(self, state):
        self.age = state["age"]


data = Ageing()
kinds = [
    kind
    for kind in vars(optim).values()
    if isinstance(kind, type) and kind not in (optim.Optimizer, optim.LBFGS, optim.SparseAdam)
]
torch.manual_seed(0)
# In bfloat16, some optimizers' state has another type than the parameter.
layers = nn.ModuleList(nn.Linear(4, 4, bias=False, dtype=torch.bfloat16) for _ in kinds)
model = nn.ModuleDict(
    {
        "layers": layers,
        "conv": nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last),
        "late": Counting(4, 4).requires_grad_(False),
        "table": nn.Embedding(9, 4, sparse=True),
        "noise": nn.Dropout(),
    }
)
fused = optim.AdamW(model.conv.parameters(), fused=True)
others = [kind(layer.parameters(), lr=0.01) for kind, layer in zip(kinds, layers, strict=True)]
others.append(optim.SparseAdam(model.table.parameters()))
by_name = {type(optimizer).__name__: optimizer for optimizer in others}
rates = [
    schedulers.OneCycleLR(by_name["Adam"], 0.1, total_steps=100),
    schedulers.CyclicLR(by_name["SGD"], 0.01, 0.1, step_size_up=3),
    schedulers.MultiStepLR(by_name["NAdam"], [3, 9, 14]),
    schedulers.LambdaLR(by_name["RAdam"], lambda step: 1 / (1 + step)),
    schedulers.CosineAnnealingWarmRestarts(by_name["RMSprop"], 4),
]
plateau = schedulers.ReduceLROnPlateau(by_name["Adamax"], patience=1, threshold=0.5)
average = optim.swa_utils.AveragedModel(model.conv)
state = {f"thing{i}": thing for i, thing in enumerate([*others, *rates, plateau, average, data])}
run = lockstep.Run(
    model, fused, data, global_batch=6, micro_batch=2, reproducible=True, state=state
)
history = run.values.setdefault("history", [])
run.values["first"] = run.values["last"] = torch.zeros(())


def loss(x):
    parts = [layer(x.bfloat16()).float() for layer in layers]
    parts += [model.late(model.noise(x)), model.table(x.abs().long())]
    parts += [model.conv(x.repeat(1, 2).view(-1, 2, 2, 2)) - average.module.bias.detach().sum()]
    scale = 1 + len(history) + run.values["first"] - run.values["last"] / 100
    return scale * sum((part - 1).square().mean() for part in parts)


for epoch in run.epochs(99, max_steps=int(sys.argv[1])):
    for step in epoch.steps(loss):
        for stepped in (fused, *others, *rates):
            stepped.step()
        plateau.step(step.loss)
        history.append(step.loss)
        run.values["last"] = torch.tensor(float(step.number))
        average.update_parameters(model.conv)
        if step.number == 2:
            fused.add_param_group({"params": model.late.requires_grad_().parameters(), "lr": 0.02})
            model.noise.eval()
        if [str(step.number)] == sys.argv[2:] and run.is_leader and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
    model.late.epochs += 1
    data.age += 1
    run.values["scores"] = run.evaluate(data.points[:2], loss)
