"""Shortens the wait for rank 0's store, which is part of each restart."""

import contextlib
import functools
import importlib
import socket
import time
from typing import Any

_LONGEST_WAIT, _BETWEEN_TRIES = 30.0, 0.005


def install() -> None:
    """A client that comes before the store sleeps for half a second or more, so it waits here."""
    module: Any = importlib.import_module("torch.distributed.rendezvous")
    if (create := getattr(module, "_create_c10d_store", None)) is None:
        return

    @functools.wraps(create)
    def create_when_listening(host: str, port: int, rank: int, *rest: Any, **options: Any) -> Any:  # noqa: ANN401
        deadline = time.monotonic() + _LONGEST_WAIT
        while rank != 0 and time.monotonic() < deadline:
            with (
                contextlib.suppress(OSError, OverflowError),
                socket.create_connection((host, port), 1),
            ):
                break
            time.sleep(_BETWEEN_TRIES)
        return create(host, port, rank, *rest, **options)

    module._create_c10d_store = create_when_listening
