"""Data-parallel training that goes on, in the same processes, when trainers come and go.

model = Net().to(lockstep.device())
run = lockstep.Run(model, optimizer, dataset, global_batch=128, micro_batch=32)
for epoch in run.epochs(10):
    for step in epoch.steps(loss):
        optimizer.step()
"""

# It comes first, to explain what would otherwise be an undefined symbol.
from . import _torch_version  # noqa: F401

# isort: split
from . import _build
from ._loss import Loss, Scores
from ._native import Error
from ._process import device, long_task, once_per_node
from ._run import Epoch, Run, Step

__version__ = _build.VERSION
__all__ = [
    "Epoch",
    "Error",
    "Loss",
    "Run",
    "Scores",
    "Step",
    "device",
    "long_task",
    "once_per_node",
]
