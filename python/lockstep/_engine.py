"""Loads the engine, and gathers the public names that depend on it."""

# This import comes first, because a wrong PyTorch would otherwise show as an undefined symbol.
from . import _torch_version  # noqa: F401

# isort: split
from . import _failure_reports
from ._loop.driver import Epoch, Step
from ._loss import Loss, Scores
from ._native import Error
from ._process import device, long_task, once_per_node
from ._run import Run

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
