"""Notices when the training loop keeps state in a file, which a snapshot cannot take back.

A restarted script finds such a file as the last process left it. That is wrong only if the script
reads the file before it has written it anew. The lines that run again on the way to the snapshot
must not replace a file such as the best checkpoint, so those writes are left out.
"""

import builtins
import contextlib
import dataclasses
import functools
import io
import os
import sys
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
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


def _new_places(path: str, moved_paths: Mapping[str, str]) -> Iterator[str]:
    """Yields where a restarted script will look for a file, such as in a new temporary folder."""
    for old, new in moved_paths.items():
        if (folder := _path_of(old)) and Path(path).is_relative_to(folder):
            yield _path_of(new / Path(path).relative_to(folder)) or path


def _wrap(method: Callable[..., Live], plain: Live) -> Live:
    # A partial is not bound when a class has it as an attribute, just as a built-in is not.
    return functools.update_wrapper(functools.partial(method, plain), plain)


@dataclasses.dataclass
class _Written:
    # The loop only ever adds to the file.
    is_log: bool
    # The file was not as the snapshot had left it, and has not been written anew.
    is_tainted: bool = False
    digest: list[int] | None = None
    changed_at: int = 0


class FileWatch:
    """Sees what goes through `open`, `os.replace`, `torch.save` and safetensors.

    `earlier` is what describe() gave at the snapshot to which this process is on its way, if any.
    """

    def __init__(
        self,
        earlier: dict[str, Any],
        is_training: Callable[[], bool],
        refuse: Callable[[str], None],
    ) -> None:
        self._earlier = earlier
        self._is_training = is_training
        self._refuse = refuse
        self._files: dict[str, _Written] = {}
        self._streams: weakref.WeakValueDictionary[str, Live] = weakref.WeakValueDictionary()
        self.read_back: set[str] = set()
        # While this is set, lines run again whose saves have been made already, with other weights.
        self.is_replaying = False
        builtins.open = io.open = _wrap(self._open, _plain_open)
        torch.save = _wrap(self._save, torch.save)
        os.replace = _wrap(self._move, os.replace)
        os.rename = _wrap(self._move, os.rename)
        self.watch_safetensors()

    def watch_safetensors(self) -> None:
        """That library opens its files in Rust. Until the script imports it, this does nothing."""
        names = getattr(sys.modules.get("safetensors.torch"), "__dict__", {})
        for name, method in (("serialize_file", self._serialize), ("safe_open", self._safe_open)):
            if name in names and type(names[name]) is not functools.partial:
                names[name] = _wrap(method, names[name])

    def _is_spared(self, path: str) -> bool:
        """Returns whether a write would replace a result of the loop with something older."""
        return path in self._earlier and self._earlier[path]["is_result"] and Path(path).exists()

    def _open(
        self, plain: Live, /, file: Live, mode: str = "r", *rest: Live, **options: Live
    ) -> Live:
        writes, is_training = "r" not in mode or "+" in mode, self._is_training()
        caller = str(sys._getframe(1).f_globals.get("__name__"))
        is_logger = caller not in ("os", "tempfile") and UNCONCERNED_MODULES.fullmatch(caller)
        if is_logger or not (writes or is_training) or (path := _path_of(file)) is None:
            return plain(file, mode, *rest, **options)
        if "w" in mode and self._is_spared(path):
            with tempfile.NamedTemporaryFile() as scrap:
                return plain(scrap.name, mode, *rest, **options)
        if is_training and "r" in mode:
            self._note_read(path, is_copy=caller == "shutil")
        if is_training and writes:
            self._note_write(path, is_whole="w" in mode or "x" in mode)
        stream = plain(file, mode, *rest, **options)
        if writes:
            self._streams[path] = stream
        return stream

    def _begin_save(self, file: object) -> bool:
        """Returns whether the save is to be made."""
        if (path := _path_of(file)) is None:
            return True
        if self._is_training():
            self._note_write(path, is_whole=True)
        return not (self._is_spared(path) or (self.is_replaying and Path(path).exists()))

    def _save(self, plain: Live, /, obj: Live, f: Live, *rest: Live, **options: Live) -> None:
        if self._begin_save(f):
            plain(obj, f, *rest, **options)

    def _serialize(self, plain: Live, /, tensors: Live, filename: Live, **options: Live) -> None:
        if self._begin_save(filename):
            plain(tensors, filename, **options)

    def _safe_open(self, plain: Live, /, filename: Live, *rest: Live, **options: Live) -> Live:
        if self._is_training() and (path := _path_of(filename)):
            self._note_read(path)
        return plain(filename, *rest, **options)

    def _move(self, plain: Live, /, src: Live, dst: Live, **options: Live) -> None:
        path = None if options else _path_of(dst)
        if path and self._is_spared(path):
            Path(src).unlink()
            return
        plain(src, dst, **options)
        if path and self._files.pop(_path_of(src) or "", None):
            self._note_write(path, is_whole=True)

    def _note_read(self, path: str, is_copy: bool = False) -> None:
        # After the loop, a log is read for a plot rather than for the weights.
        if (file := self._files.get(path)) is None or (file.is_log and not loops.stack):
            return
        if file.is_tainted:
            self._refuse(f"cannot go on: it reads {path}, which has changed since the snapshot")
        if loops.stack and not is_copy:
            self.read_back.add(path)

    def _note_write(self, path: str, is_whole: bool) -> None:
        earlier = self._files.pop(path, None)
        self._files[path] = earlier if earlier and not is_whole else _Written(not is_whole)
        if len(self._files) > _MOST_FILES:
            del self._files[next(iter(self._files))]

    def forget(self) -> None:
        """Call this when a loop has turned out not to be the training loop."""
        self._files.clear()
        self.read_back.clear()

    def describe(self) -> dict[str, Any]:
        for path, file in list(self._files.items()):
            try:
                if (changed_at := Path(path).stat().st_mtime_ns) != file.changed_at:
                    file.changed_at, file.digest = changed_at, _digest(path)
            except OSError:
                if not file.is_tainted:
                    del self._files[path]
        return {
            path: {
                "is_log": file.is_log,
                "is_tainted": file.is_tainted,
                "is_result": self._is_result(path),
                "digest": file.digest,
            }
            for path, file in self._files.items()
        }

    def _is_result(self, path: str) -> bool:
        """Returns whether the loop has closed the file, and does not read it back."""
        return getattr(self._streams.get(path), "closed", True) and path not in self.read_back

    def resume(self, moved_paths: Mapping[str, str]) -> list[str]:
        """Call this once the snapshot is in place. Returns the results that a move has lost."""
        lost = []
        for old, then in self._earlier.items():
            for path in (old, *_new_places(old, moved_paths)):
                is_tainted = then["is_tainted"] or _digest(path) != then["digest"]
                self._files[path] = _Written(then["is_log"], is_tainted)
                if is_tainted and path != old and then["is_result"] and not then["is_log"]:
                    lost.append(path)
        self._earlier, self.is_replaying = {}, False
        return list(dict.fromkeys(lost))
