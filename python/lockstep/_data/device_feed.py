"""Moves loaded batches to the trainer's device without making the host wait for it."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

# This is what comes with each batch, such as the number of its samples.
_Note = TypeVar("_Note")


@functools.cache
def _takes_non_blocking(function: Callable[..., object]) -> bool:
    return "non_blocking" in inspect.signature(function).parameters


def to_device(batch: object, device: torch.device, move: Callable[[Tensor], Tensor]) -> object:
    """Returns the batch on `device`. An object's own `to` moves it, and `move` any other tensor."""
    if isinstance(batch, Tensor):
        return move(batch)
    if callable(to := getattr(batch, "to", None)):
        can_overlap = inspect.ismethod(to) and _takes_non_blocking(to.__func__)
        result = to(device, non_blocking=True) if can_overlap else to(device)
        return batch if result is None else result
    if isinstance(batch, Mapping):
        mapping = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            mapping[key] = to_device(value, device, move)
        return mapping
    if isinstance(batch, list | tuple):
        items = [to_device(item, device, move) for item in batch]
        return getattr(batch, "_make", type(batch))(items)
    if dataclasses.is_dataclass(batch):
        moved = copy.copy(batch)
        for field in dataclasses.fields(batch):
            value = to_device(getattr(batch, field.name), device, move)
            object.__setattr__(moved, field.name, value)
        return moved
    return batch


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns the stream that all feeds share, as the allocator has a memory pool per stream."""
    return torch.cuda.Stream(device)


class DeviceFeed(Generic[_Note]):
    """Implements `_native.Feed`. The engine owns it, and calls it from one thread at a time.

    For a GPU it copies on a side stream, so that the copy overlaps the previous batch's kernels.
    """

    def __init__(
        self, batches: Iterator[tuple[Any, _Note]], device: torch.device, loads_ahead: bool
    ) -> None:
        """Prefetches only if workers load ahead anyway. Otherwise a body may change the data."""
        self._batches, self._device, self._loads_ahead = batches, device, loads_ahead
        self._stream = _copy_stream(device) if device.type == "cuda" else None
        self._prefetched: Future[tuple[Any, _Note]] | None = None

    def prefetch(self) -> None:
        if not self._loads_ahead or self._prefetched is not None:
            return
        self._prefetched = Future()
        try:
            self._prefetched.set_result(self._load_next())
        except StopIteration:
            # A stored exception is in a reference cycle, which would keep the workers alive.
            self._prefetched = None
        except Exception as error:
            self._prefetched.set_exception(error)

    def __next__(self) -> tuple[Any, _Note]:
        prefetched, self._prefetched = self._prefetched, None
        loaded = self._load_next() if prefetched is None else prefetched.result()
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
        return loaded

    def _load_next(self) -> tuple[Any, _Note]:
        batch, note = next(self._batches)
        if self._device.type != "cpu":
            batch = to_device(batch, self._device, self._move)
        return batch, note

    def _move(self, tensor: Tensor) -> Tensor:
        is_plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
        if self._stream is None or not is_plain:
            return tensor.to(self._device, non_blocking=True)
        with torch.cuda.stream(self._stream):
            moved = tensor.to(self._device, non_blocking=True)
        # Otherwise the side stream could reuse the memory while the model still reads it.
        moved.record_stream(torch.cuda.current_stream(self._device))
        return moved
