"""The options of DataLoader's worker processes, and what each does when it starts."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

from torch.utils.data import get_worker_info

from .. import _native


@dataclasses.dataclass(frozen=True)
class WorkerOptions:
    """The options that all loaders of a Run share."""

    count: int | None
    """The Run's `num_workers`. With None, each loader chooses for its data set."""
    init_fn: Callable[[int], object] | None
    reproducible: bool
    user_sockets: set[str]
    """The sockets that were open before the Run. The data set may need them, so they stay open."""


def open_tcp_sockets() -> dict[int, str]:
    """Maps the descriptor of each of this process's TCP sockets to a name that identifies it."""
    sockets = {}
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.getxattr(entry, "system.sockprotoname").startswith(b"TCP"):
                sockets[int(entry.name)] = str(entry.readlink())
    return sockets


def start_worker(options: WorkerOptions, dataset: object, worker_id: int) -> None:
    """Sets up a new worker process. This is DataLoader's `worker_init_fn`."""
    _native.die_with_parent()
    # Peers learn of a trainer's death when its connections close, so no fork may keep them open.
    with Path(os.devnull).open("rb") as null:
        for descriptor, socket in open_tcp_sockets().items():
            if socket not in options.user_sockets:
                os.dup2(null.fileno(), descriptor)
    # The user's code expects its own data set here, and not the loader's wrapper.
    object.__setattr__(get_worker_info(), "dataset", dataset)
    if options.init_fn is not None:
        options.init_fn(worker_id)
