"""Encodes the immutable things that have no identity worth keeping, and finds classes by name."""

import datetime
import enum
import pathlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .record import Live, Value

PLAIN = frozenset({type(None), bool, int, float, str})
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


class Lost(Exception):
    """Something in a record cannot be had in this process. The message says what it is."""


def name_of(thing: Live) -> list[str]:
    """Returns the module and the qualified name of a class or a function."""
    return [str(getattr(thing, "__module__", None) or ""), str(thing.__qualname__)]


def find(name: list[str]) -> Live:
    """Undoes name_of(). It imports nothing, and returns None for what it cannot find."""
    found: Live = sys.modules.get(name[0])
    for part in name[1].split("."):
        found = getattr(found, part, None)
    return found


def find_class(name: list[str], base: type[Any] = object) -> Live:
    if not (isinstance(found := find(name), type) and issubclass(found, base)):
        raise Lost(f"a {name[1]}, whose class the restarted script has not made or imported")
    return found


def encoder_for(kind: type[Any]) -> Callable[[Live], Value] | None:
    """Returns None unless the class's instances are immutable and hold no other objects."""
    if issubclass(kind, enum.Enum):
        return lambda value: ["enum", name_of(kind), value.name]
    if issubclass(kind, np.generic) and not issubclass(kind, np.void):
        return lambda value: ["scalar", value.dtype.str, value.tobytes().hex()]
    if issubclass(kind, pathlib.PurePosixPath):
        return lambda value: ["path", str(value)]
    if issubclass(kind, _TORCH_CONSTANTS):
        return lambda value: ["torch", str(value).removeprefix("torch.")]
    return _ENCODERS.get(kind)


_ENCODERS: dict[type[Any], Callable[[Live], Value]] = {
    bytes: lambda value: ["bytes", value.hex()],
    complex: lambda value: ["complex", value.real, value.imag],
    range: lambda value: ["range", value.start, value.stop, value.step],
    slice: lambda value: ["slice", *(_index(end) for end in (value.start, value.stop, value.step))],
    torch.Size: lambda value: ["size", *map(int, value)],
    torch.device: lambda value: ["device", value.type, value.index is not None],
    datetime.datetime: lambda value: ["datetime", value.isoformat()],
    datetime.date: lambda value: ["date", value.isoformat()],
    datetime.timedelta: lambda value: ["timedelta", value.days, value.seconds, value.microseconds],
}


def _index(end: Live) -> int | None:
    return end.__index__() if hasattr(end, "__index__") else None


def device_of(kind: str, indexed: bool = True) -> torch.device:
    """A restarted rank may have another GPU, so a record names only the kind of device."""
    if indexed and kind == "cuda":
        return torch.device(kind, torch.cuda.current_device())
    return torch.device(kind)


def decode(value: Value) -> Live:
    match value:
        case ["enum", name, member] if member in (
            members := find_class(name, enum.Enum).__members__
        ):
            return members[member]
        case ["scalar", dtype, digits] if (size := np.dtype(dtype).itemsize) > 0:
            return np.frombuffer(bytes.fromhex(digits)[:size], dtype)[0]
        case ["path", text]:
            return pathlib.Path(text)
        case ["torch", name] if isinstance(constant := vars(torch).get(name), _TORCH_CONSTANTS):
            return constant
        case ["bytes", digits]:
            return bytes.fromhex(digits)
        case ["complex" | "range" | "slice" as kind, *arguments]:
            return {"complex": complex, "range": range, "slice": slice}[kind](*arguments)
        case ["size", *sizes]:
            return torch.Size(sizes)
        case ["device", kind, indexed]:
            return device_of(kind, indexed)
        case ["datetime", text]:
            return datetime.datetime.fromisoformat(text)
        case ["date", text]:
            return datetime.date.fromisoformat(text)
        case ["timedelta", *parts]:
            return datetime.timedelta(*parts)
    raise Lost(f"a value of the kind {value[0]}")
