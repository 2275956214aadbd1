"""The connection to this node's worker. worker/snapshots/messages.proto has the messages."""

import dataclasses
import errno
import json
import mmap
import os
import select
import socket
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from .packing import Blob, pack

_SHARED_MEMORY = "/dev/shm"
# A DataLoader's processes crash when /dev/shm is full, so one part in this many stays free.
_HEADROOM = 4
_LARGEST_MESSAGE = 1 << 16
_MOST_PARTS = 16
_MOST_WARNINGS, _LONGEST_TEXT = 20, 2000


@dataclasses.dataclass(frozen=True)
class Invitation:
    """This mirrors the message of the same name in snapshot.proto."""

    id: int = 0
    boundary: int = 0
    last: bool = False
    exit: bool = False


def is_available() -> bool:
    return bool(os.environ.get("LOCKSTEP_SNAPSHOT_SOCKET"))


class Worker:
    """Making one waits until the coordinator has decided where this process begins."""

    def __init__(self) -> None:
        self.rank = int(os.environ["RANK"])
        self.world_size = int(os.environ["WORLD_SIZE"])
        self.invitation = Invitation()
        self._status: dict[str, Any] = {"trainer": os.environ["LOCKSTEP_TRAINER"], "warnings": []}
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.settimeout(None)
        self._socket.connect("\0" + os.environ["LOCKSTEP_SNAPSHOT_SOCKET"])
        self._readable = select.poll()
        self._readable.register(self._socket, select.POLLIN)
        self.report()
        message, files = self._receive()
        # These are the parts of the shard to resume from, by name. There may be none.
        self.parts: dict[str, memoryview] = {}
        for name, file in zip(message["start"]["parts"], files, strict=True):
            self.parts[name] = memoryview(mmap.mmap(file, 0, access=mmap.ACCESS_COPY))
            os.close(file)

    def _send(self, files: Iterable[int] = (), **message: object) -> None:
        socket.send_fds(self._socket, [json.dumps(message).encode()], list(files))

    def _receive(self) -> tuple[dict[str, Any], list[int]]:
        text, files, _, _ = socket.recv_fds(self._socket, _LARGEST_MESSAGE, _MOST_PARTS)
        if not text:
            raise ConnectionError(
                "the worker has hung up; only one process of each rank can keep snapshots"
            )
        message = json.loads(text)
        if (fields := message.get("invitation")) is not None:
            numbers = int(fields["id"]), int(fields["boundary"])
            self.invitation = Invitation(*numbers, fields["last"], fields["exit"])
        return message, files

    def poll(self) -> None:
        """Brings `invitation` up to date without waiting."""
        while self._readable.poll(0):
            self._receive()

    def wait(self) -> None:
        """Waits for the next change of `invitation`."""
        self._receive()

    def report(self, **changes: object) -> None:
        """Changes fields of this process's ScriptStatus."""
        self._status.update(changes)
        self._send(status=self._status)

    def warn(self, text: str) -> None:
        warnings = self._status["warnings"]
        if (text := _fit(text)) not in warnings and len(warnings) < _MOST_WARNINGS:
            self.report(warnings=[*warnings, text])

    def refuse(self, reason: str) -> NoReturn:
        """Ends the job. The script gets no chance to catch that, or to save what it has."""
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        self.report(refusal=_fit(reason))
        while not self.invitation.exit:
            self.wait()
        os._exit(1)

    def put_part(self, snapshot: int, part: str, blobs: Sequence[Blob]) -> None:
        """Does nothing if another process on this node writes the same. May raise OSError."""
        name = {"snapshot": snapshot, "name": part}
        self._send(claim=name)
        message, spare = self._receive()
        while "granted" not in message:
            message, spare = self._receive()
        if not message["granted"]:
            return
        descriptor = spare[0] if spare else os.open(_SHARED_MEMORY, os.O_TMPFILE | os.O_RDWR, 0o600)
        # Writing to a mapping would be no faster, and would end in SIGBUS when room runs out.
        with os.fdopen(descriptor, "wb") as file:
            _check_room(sum(map(len, blobs)) - os.fstat(descriptor).st_size)
            file.writelines(pack(blobs))
            file.truncate()
            self._send([descriptor], part=name)

    def put_shard(self, snapshot: int, step: int, parts: list[str]) -> None:
        about = {"id": snapshot, "step": step, "world_size": self.world_size}
        self._send(shard={"snapshot": about, "rank": self.rank, "parts": parts})


def _check_room(size: int) -> None:
    space = os.statvfs(_SHARED_MEMORY)
    # A tmpfs without a limit reports no blocks.
    free = (space.f_bavail - space.f_blocks / _HEADROOM) * space.f_frsize
    if space.f_blocks > 0 and size > max(free, 0):
        raise OSError(errno.ENOSPC, f"{_SHARED_MEMORY} has too little room; make it larger")


def _fit(text: str) -> str:
    return text.encode(errors="replace")[:_LONGEST_TEXT].decode(errors="ignore")
