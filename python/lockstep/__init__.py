"""Data-parallel training that goes on, in the same processes, when trainers come and go.

model = Net().to(lockstep.device())
run = lockstep.Run(model, optimizer, dataset, global_batch=128, micro_batch=32)
for epoch in run.epochs(10):
    for step in epoch.steps(loss):
        optimizer.step()
"""

# The package adapts PyTorch's Python objects to the C++ engine, which is `_native`. Start reading
# at `_run`, which puts these together:
#
#   _loop     turns the engine's calls into the user's `for` loops
#   _data     loads the batches that the engine asks for
#   _state    presents the model, the optimizer and the user's objects as named tensors
#   _checks   finds mistakes in a script that would otherwise spoil its result silently

# This import comes first, because a wrong PyTorch would otherwise show as an undefined symbol.
from . import _torch_version  # noqa: F401

# isort: split
from . import _build, _failure_reports
from ._loop.driver import Epoch, Step
from ._loss import Loss, Scores
from ._native import Error
from ._process import device, long_task, once_per_node
from ._run import Run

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

_failure_reports.install()
