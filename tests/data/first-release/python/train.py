"""A job whose data set is just too large for a new run to store its shuffle."""

import os

import torch
from torch import Tensor, nn

import lockstep


class Waves:
    def __len__(self) -> int:
        return 2**24 + 1

    def __getitem__(self, index: int) -> Tensor:
        return (torch.arange(1, 4, dtype=torch.float64) * index).sin().float()


def build() -> tuple[nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def loss(model: nn.Module, batch: Tensor) -> Tensor:
    return nn.functional.mse_loss(model(batch[:, :2]), batch[:, 2:])


model, optimizer, scheduler = build()
run = lockstep.Run(
    model, optimizer, Waves(), global_batch=8, seed=5, num_workers=0, state={"rate": scheduler}
)
for step in run.steps(lambda batch: loss(model, batch), max_steps=int(os.environ["STEPS"])):
    optimizer.step()
    scheduler.step()
    run.values.setdefault("losses", []).append(step.loss)
    if step.number == 2:
        run.save("best", files={"note.txt": b"of step 2"})
