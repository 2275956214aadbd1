"""What Lockstep knows of torch.compile's internals."""

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

from torch.nn.parallel import DistributedDataParallel

# All that the compiler asks of a DDP module is the size of a bucket, which is DDP's here too.
_AS_DDP: Any = types.SimpleNamespace(bucket_bytes_cap=25 << 20)


def has_compiled() -> bool:
    """Whether the compiler has made a graph in this process, also for a loss function."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo is not None and dynamo.counters["stats"]["unique_graphs"] > 0


@contextlib.contextmanager
def graphs_split_by_bucket() -> Iterator[None]:
    """Has the compiler cut its graphs as under DDP. One graph gives all its gradients at its end.

    `torch._dynamo.config.optimize_ddp = False` turns that off, as it does there.
    """
    outer = DistributedDataParallel._active_ddp_module
    DistributedDataParallel._active_ddp_module = _AS_DDP
    try:
        yield
    finally:
        DistributedDataParallel._active_ddp_module = outer
