"""The public functions that concern the trainer's whole process, and work without a Run."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from . import _native
from ._arguments import to_utf8


def device() -> torch.device:
    """Returns the device of this trainer's slot. Move the model there before making a Run."""
    return torch.device(_native.device())


def once_per_node(prepare: Callable[[], object]) -> None:
    """Calls `prepare` in the first of the job's trainers on this node, while the others wait.

    If that trainer dies or raises, the next one takes over. All trainers must make their calls of
    this function in the same order.
    """
    _native.once_per_node(prepare)


@contextlib.contextmanager
def long_task(name: str, timeout: float | None = None) -> Iterator[None]:
    """Marks work within the loop that keeps the other trainers waiting, such as an upload.

    The work does not count as a hang, unless it takes longer than `timeout` seconds.
    """
    if timeout is not None and not timeout > 0:
        _native.refuse(f"a long task's timeout is {timeout}, but must be above 0 seconds")
    end = _native.begin_long_task(to_utf8(str(name)), timeout or 0)
    try:
        yield
    finally:
        end()
