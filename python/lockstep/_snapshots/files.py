"""Notices when the training loop keeps state in a file, which a snapshot cannot take back.

A restarted script finds such a file as the last process left it, or as its own first lines make it.
That is wrong only if the loop reads the file before it has written it anew.
"""

import builtins
import contextlib
import functools
import io
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Only so much of a file is compared, and only the files that were written last.
_COMPARED_BYTES, _MOST_FILES = 1 << 20, 256

_plain_open = io.open


def _digest(path: str) -> list[int] | None:
    with contextlib.suppress(OSError):
        if Path(path).is_file():
            with _plain_open(path, "rb") as file:
                return [os.fstat(file.fileno()).st_size, zlib.crc32(file.read(_COMPARED_BYTES))]
    return None


class FileWatch:
    """Sees the files that are opened through Python's `open`, from its making on."""

    def __init__(self, is_training: Callable[[], bool], refuse: Callable[[str], None]) -> None:
        self._is_training = is_training
        self._refuse = refuse
        # These have the time of the last change, and the digest at that time.
        self._written: dict[str, tuple[int, list[int] | None]] = {}
        self._expected: dict[str, list[int] | None] = {}
        self.read_back: set[str] = set()
        # A partial is not bound when a class has it as an attribute, just as the built-in is not.
        watching = functools.update_wrapper(functools.partial(self._open), _plain_open)
        builtins.open = io.open = watching

    def _open(self, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:  # noqa: ANN401
        if self._is_training() and isinstance(file, str | os.PathLike) and "a" not in mode:
            self._note(os.path.abspath(file), mode)  # noqa: PTH100
        return _plain_open(file, mode, *arguments, **options)

    def _note(self, path: str, mode: str) -> None:
        if "r" in mode:
            if path in self._expected and self._expected.pop(path) != _digest(path):
                self._refuse(
                    f"cannot go on: the loop reads {path}, which has changed since the snapshot"
                )
            if path in self._written:
                self.read_back.add(path)
        if ("r" not in mode or "+" in mode) and not path.startswith(("/dev/", "/proc/", "/sys/")):
            self._expected.pop(path, None)
            self._written.pop(path, None)
            self._written[path] = (0, None)
            if len(self._written) > _MOST_FILES:
                del self._written[next(iter(self._written))]

    def digests(self) -> dict[str, list[int] | None]:
        for path, (known, _) in list(self._written.items()):
            try:
                if (changed := Path(path).stat().st_mtime_ns) != known:
                    self._written[path] = (changed, _digest(path))
            except OSError:
                del self._written[path]
        return self._expected | {path: digest for path, (_, digest) in self._written.items()}

    def expect(self, digests: dict[str, list[int] | None]) -> None:
        self._expected = digests
