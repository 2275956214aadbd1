"""Notices when the training loop keeps state in a file, which a snapshot cannot take back.

A restarted script finds such a file as the last process left it, or as its own first lines make it.
That is wrong only if the script reads the file before it has written it anew.
"""

import builtins
import contextlib
import dataclasses
import functools
import io
import os
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from . import loops
from .kinds.base import UNCONCERNED_MODULES
from .record import Live

# Only so much of each end of a file is compared, and only the files that were written last.
_COMPARED_BYTES, _MOST_FILES = 1 << 18, 256

_plain_open = io.open


def _digest(path: str) -> list[int] | None:
    with contextlib.suppress(OSError):
        if Path(path).is_file():
            with _plain_open(path, "rb") as file:
                size, start = os.fstat(file.fileno()).st_size, file.read(_COMPARED_BYTES)
                file.seek(max(size - _COMPARED_BYTES, 0))
                return [size, zlib.crc32(start + file.read(_COMPARED_BYTES))]
    return None


def _path_of(file: object) -> str | None:
    path = os.fsdecode(os.path.abspath(file)) if isinstance(file, str | os.PathLike) else None  # noqa: PTH100
    return None if path is None or path.startswith(("/dev/", "/proc/", "/sys/")) else path


@dataclasses.dataclass
class _Written:
    # The loop only ever adds to the file.
    is_log: bool
    # The file was not as the snapshot had left it, and has not been written anew.
    is_tainted: bool = False
    digest: list[int] | None = None
    changed_at: int = 0


class FileWatch:
    """Sees what goes through Python's `open`, `os.replace` and `torch.save`, from its making on."""

    def __init__(self, is_training: Callable[[], bool], refuse: Callable[[str], None]) -> None:
        self._is_training = is_training
        self._refuse = refuse
        self._files: dict[str, _Written] = {}
        self.read_back: set[str] = set()
        # While this is set, lines run again whose saves have been made already, with other weights.
        self.is_replaying = False
        builtins.open = io.open = self._wrap(self._open, _plain_open)
        torch.save = self._wrap(self._save, torch.save)
        os.replace = self._wrap(self._move, os.replace)
        os.rename = self._wrap(self._move, os.rename)

    def _wrap(self, method: Callable[..., Live], plain: Live) -> Live:
        # A partial is not bound when a class has it as an attribute, just as a built-in is not.
        return functools.update_wrapper(functools.partial(method, plain), plain)

    def _open(
        self, plain: Live, /, file: Live, mode: str = "r", *rest: Live, **options: Live
    ) -> Live:
        caller = str(sys._getframe(1).f_globals.get("__name__"))
        is_logger = caller not in ("os", "tempfile") and UNCONCERNED_MODULES.fullmatch(caller)
        if self._is_training() and not is_logger and (path := _path_of(file)):
            if "r" in mode:
                self._note_read(path)
            if "r" not in mode or "+" in mode:
                self._note_write(path, is_whole="w" in mode or "x" in mode)
        return plain(file, mode, *rest, **options)

    def _save(self, plain: Live, /, obj: Live, f: Live, *rest: Live, **options: Live) -> None:
        path = _path_of(f)
        if path and self.is_replaying and Path(path).exists():
            return
        if path and self._is_training():
            self._note_write(path, is_whole=True)
        plain(obj, f, *rest, **options)

    def _move(self, plain: Live, /, src: Live, dst: Live, **options: Live) -> None:
        plain(src, dst, **options)
        if (path := _path_of(dst)) and self._files.pop(_path_of(src) or "", None):
            self._note_write(path, is_whole=True)

    def _note_read(self, path: str) -> None:
        # After the loop, a log is read for a plot rather than for the weights.
        if (file := self._files.get(path)) is None or (file.is_log and not loops.stack):
            return
        if file.is_tainted:
            self._refuse(f"cannot go on: it reads {path}, which has changed since the snapshot")
        if loops.stack:
            self.read_back.add(path)

    def _note_write(self, path: str, is_whole: bool) -> None:
        earlier = self._files.pop(path, None)
        self._files[path] = earlier if earlier and not is_whole else _Written(not is_whole)
        if len(self._files) > _MOST_FILES:
            del self._files[next(iter(self._files))]

    def describe(self) -> dict[str, Any]:
        for path, file in list(self._files.items()):
            try:
                if (changed_at := Path(path).stat().st_mtime_ns) != file.changed_at:
                    file.changed_at, file.digest = changed_at, _digest(path)
            except OSError:
                if not file.is_tainted:
                    del self._files[path]
        return {
            path: [file.is_log, file.is_tainted, file.digest] for path, file in self._files.items()
        }

    def resume(self, described: dict[str, Any]) -> None:
        self.is_replaying = False
        self._files = {
            path: _Written(is_log, is_tainted or _digest(path) != digest)
            for path, (is_log, is_tainted, digest) in described.items()
        }
