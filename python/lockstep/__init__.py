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
#   _loop          turns the engine's calls into the user's `for` loops
#   _data          loads the batches that the engine asks for
#   _streams       does the same for data without indices
#   _state         presents the model, the optimizer and the user's objects as named tensors
#   _tracking      sends the job's figures to the experiment trackers in `trackers`
#   _torchmetrics  gathers the metric objects that an evaluation updates
#   _checks        finds mistakes in a script that would otherwise spoil its result silently
#
# `transformers` runs Hugging Face's Trainer on a Run.
# `_launcher` and `_snapshots` serve scripts that have their own loop, and need no engine.

import importlib
from typing import TYPE_CHECKING

from . import _build
from ._snapshots.keep import Kept, keep

if TYPE_CHECKING:
    from . import trackers
    from ._engine import Epoch, Error, Loss, Run, Scores, Step, device, long_task, once_per_node

__version__ = _build.VERSION
__all__ = [
    "Epoch",
    "Error",
    "Kept",
    "Loss",
    "Run",
    "Scores",
    "Step",
    "device",
    "keep",
    "long_task",
    "once_per_node",
    "trackers",
]


def __getattr__(name: str) -> object:
    """Loads the engine when it is first needed, since it fits only one version of PyTorch."""
    if name == "trackers":
        return importlib.import_module(".trackers", __name__)
    if name not in __all__:
        raise AttributeError(f"module 'lockstep' has no attribute '{name}'")
    value = globals()[name] = getattr(importlib.import_module("._engine", __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
