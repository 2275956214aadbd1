"""The two places where Lockstep relies on torch.compile's internals."""

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

from torch.nn.parallel import DistributedDataParallel

# The compiler asks a DDP module only for its bucket size. Lockstep's buckets have DDP's size.
_FAKE_DDP_MODULE: Any = types.SimpleNamespace(bucket_bytes_cap=25 << 20)


def has_compiled() -> bool:
    """Returns whether this process has compiled any graph, be it of a model or a loss function."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo is not None and dynamo.counters["stats"]["unique_graphs"] > 0


@contextlib.contextmanager
def graphs_split_by_bucket() -> Iterator[None]:
    """Makes the compiler split its graphs at the gradient buckets, as it does under DDP.

    A graph yields all its gradients at its end, so with a single one no reduction could overlap
    the backward pass. `torch._dynamo.config.optimize_ddp = False` turns this off, as under DDP.
    """
    outer = DistributedDataParallel._active_ddp_module
    DistributedDataParallel._active_ddp_module = _FAKE_DDP_MODULE
    try:
        yield
    finally:
        DistributedDataParallel._active_ddp_module = outer
