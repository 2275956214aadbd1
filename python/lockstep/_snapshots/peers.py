"""Ends a process whose peer has gone. The job then restarts, and that is no fault of this one."""

import os
import sys
from typing import NoReturn

# Gloo raises a plain RuntimeError with one of these.
_SIGNS = ("gloo/transport", "Connection closed by peer")


def is_about_a_peer(error: BaseException | None) -> bool:
    of_nccl = getattr(sys.modules.get("torch.distributed"), "DistError", ())
    of_gloo = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)
    return of_gloo or isinstance(error, of_nccl)


def leave() -> NoReturn:
    """Python would take most of a second to end, and the restart waits for that."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
