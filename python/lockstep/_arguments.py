"""Checks the user's arguments, and converts them to the types that `_native` takes."""

import operator
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, SupportsFloat, TypeAlias

import torch

from . import _native

INT64_MAX = 2**63 - 1

Files: TypeAlias = Mapping[str, bytes | str | os.PathLike[str]] | str | os.PathLike[str]


def to_int64(name: str, value: Any) -> int:  # noqa: ANN401
    if not hasattr(value, "__index__") or abs(operator.index(value)) > INT64_MAX:
        _native.refuse(f"{name} is {value!r}, but must be a whole number below 2**63")
    return operator.index(value)


def to_logged_float(name: str, value: SupportsFloat) -> float:
    if not hasattr(value, "__float__") or (isinstance(value, torch.Tensor) and value.numel() != 1):
        _native.refuse(f"log() takes single numbers, but {name} is a {type(value).__name__}")
    return float(value.detach() if isinstance(value, torch.Tensor) else value)


def to_utf8(text: str) -> str:
    """Escapes the characters that UTF-8 cannot encode, which a file name may contain."""
    return text.encode(errors="backslashreplace").decode()


def read_files(files: Files) -> dict[str, bytes]:
    """Returns the contents of the files that were passed to `Run.save`, by name."""
    if not isinstance(files, Mapping):
        folder = Path(files)
        if not folder.is_dir():
            _native.refuse(f"save() takes a folder or a dict, but {str(folder)!r} is no folder")
        files = {
            str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()
        }
    return {
        to_utf8(name): source if isinstance(source, bytes) else Path(source).read_bytes()
        for name, source in files.items()
    }
