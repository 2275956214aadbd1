"""Keeps Python's and NumPy's global generators as independent of the rank as torch's."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


def _seed_others(seed: int) -> None:
    random.seed(seed)
    # Both are the same generator, so with the same key they would draw the same numbers.
    np.random.seed((seed & 0xFFFFFFFF, seed >> 32, 1))


def follow_torch() -> None:
    """Call it whenever the engine has seeded torch."""
    _seed_others(torch.initial_seed())


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Without `device` it leaves a GPU's generator alone, as a forked process must."""
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(seed)
    _seed_others(seed)


@contextlib.contextmanager
def others_kept() -> Iterator[None]:
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
