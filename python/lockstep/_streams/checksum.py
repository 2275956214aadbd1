"""Recognizes a sample, to check that a stream repeats itself."""

import dataclasses
import itertools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

# WebDataset adds these keys, whose values may differ between nodes.
_LOCATION_KEYS = ("__url__", "__local_path__")
_MAX_PARTS = 128
_MAX_VALUES = 256
_MAX_ROUNDED_VALUES = 4


def checksum(sample: object) -> int:
    """Returns a number from 1 to 2**31 - 1 that tells a sample from most others.

    It covers the text and the whole numbers, such as keys, tokens and labels. Pixels and
    floating-point values change with augmentation, so they count only if there is nothing else.
    """
    parts = list(itertools.islice(_parts(sample), _MAX_PARTS))
    values = [exact for part in parts if (exact := _exact(part)) is not None]
    if not values:
        values = [_rounded(part) for part in parts[:_MAX_ROUNDED_VALUES]]
    return zlib.crc32(ascii(values).encode()) % (2**31 - 1) + 1


def _parts(value: object, depth: int = 8) -> Iterator[object]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif isinstance(value, Mapping):
        # The order of the keys may come from a set, and then differs between processes.
        value = [value[key] for key in sorted(value, key=str) if key not in _LOCATION_KEYS]
    if not isinstance(value, list | tuple):
        yield value
    elif depth > 0:
        for item in value:
            yield from _parts(item, depth - 1)


def _first_values(part: object, count: int) -> list[Any]:
    if isinstance(part, torch.Tensor) and part.layout == torch.strided and not part.is_nested:
        return part.flatten()[:count].tolist()
    if isinstance(part, np.ndarray | np.number | float):
        return list(np.asarray(part).flat[:count].tolist())
    return []


def _exact(part: object) -> object:
    if isinstance(part, str | bytes):
        return len(part), part[:_MAX_VALUES]
    if isinstance(part, int):
        return int(part)
    if str(getattr(part, "dtype", "")).endswith(("int16", "int32", "int64")):
        return _first_values(part, _MAX_VALUES)
    return None


def _rounded(part: object) -> object:
    """Keeps three digits, since two kinds of CPU may differ in the last ones."""
    values = _first_values(part, _MAX_ROUNDED_VALUES)
    return [f"{value:.2e}" for value in values if isinstance(value, int | float)]
