"""Seeds Python's and NumPy's global generators along with torch's.

The engine seeds only torch, with seeds that do not depend on the rank. A script may draw from any
of the three generators, so the other two must be just as independent of the rank.
"""

import contextlib
import random
from collections.abc import Callable, Iterator

import numpy as np
import torch


def seed_from_torch() -> None:
    """Gives Python and NumPy torch's seed. Call this whenever the engine has seeded torch."""
    _seed_python_and_numpy(torch.initial_seed())


def seed_torch(seed: int, device: torch.device | None = None) -> None:
    """A forked process must not touch a GPU, so it gives no device."""
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(seed)


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seeds all three generators."""
    seed_torch(seed, device)
    _seed_python_and_numpy(seed)


def remember_python_and_numpy() -> Callable[[], None]:
    """Returns a function that puts the two generators back as they are now."""
    python_state, numpy_state = random.getstate(), np.random.get_state()

    def restore() -> None:
        random.setstate(python_state)
        np.random.set_state(numpy_state)

    return restore


@contextlib.contextmanager
def preserve_python_and_numpy() -> Iterator[None]:
    restore = remember_python_and_numpy()
    try:
        yield
    finally:
        restore()


@contextlib.contextmanager
def preserve_all(device: torch.device | None = None) -> Iterator[None]:
    gpus = [device] if device is not None and device.type == "cuda" else []
    with preserve_python_and_numpy(), torch.random.fork_rng(gpus):
        yield


def _seed_python_and_numpy(seed: int) -> None:
    random.seed(seed)
    # Both are Mersenne Twisters, so with the same key they would draw the same numbers.
    np.random.seed((seed & 0xFFFFFFFF, seed >> 32, 1))
