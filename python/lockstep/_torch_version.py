"""Refuses a torch that the engine was not built for: libtorch keeps no binary interface."""

import torch

from ._build import TORCH_VERSION

if torch.__version__.split(".")[:2] != TORCH_VERSION.split(".")[:2]:
    raise ImportError(
        f"this Lockstep was built for torch {TORCH_VERSION}, but {torch.__version__} is installed; "
        "install that torch, or build Lockstep for this one. The `lockstep` command works with any."
    )
