"""What a delivery needs of a tracker, and the two places in which a tracker can run."""

import contextlib
import dataclasses
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

# A library gets this many seconds for a call, and as many to finish once its trainer is gone.
_CALL_TIMEOUT = 120

TrackerFunction = Callable[[int, dict[str, float]], object]


@dataclasses.dataclass(frozen=True)
class Row:
    """Figures of one step. A row without any says that the later steps will be done again."""

    step: int
    figures: dict[str, float]
    time: float
    seq: int
    """The number of the job's last event that is in this row."""


class Writer:
    """Writes to one tracker. After an exception it is dropped, and later opened again."""

    def _open(self, run: str, job: str, delivered: int) -> int:
        """Begins or continues the run with that id, and returns the `seq` after which to go on.

        The job's events up to `delivered` have been written before, perhaps by another trainer.
        """
        raise NotImplementedError

    def _write(self, rows: Sequence[Row]) -> None:
        raise NotImplementedError

    def _close(self, finished: bool) -> None:
        """`finished` says that the job has reached its end."""

    def _drop(self) -> None:
        """Lets go of the tracker without waiting for it."""


class FunctionWriter(Writer):
    """Calls a function of the user's, on the delivery's thread."""

    def __init__(self, function: TrackerFunction) -> None:
        self._function = function

    def _open(self, run: str, job: str, delivered: int) -> int:
        return delivered

    def _write(self, rows: Sequence[Row]) -> None:
        for row in rows:
            if row.figures:
                self._function(row.step, row.figures)


class ProcessWriter(Writer):
    """Runs another writer in a process of its own.

    In the trainer, a library would compete for the GIL and could not be stopped when it hangs.
    MLflow would also draw from Python's global generator, on the leader alone.
    """

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._process: subprocess.Popen[bytes] | None = None

    def _open(self, run: str, job: str, delivered: int) -> int:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            start = f"from {__name__} import serve; serve({theirs.fileno()}, {os.getpid()})"
            # In its own session, the process can flush after the trainer has been killed.
            self._process = subprocess.Popen(
                [sys.executable, "-c", start],
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
            self._connection = Connection(ours.detach())
        self._connection.send(self._writer)
        return int(self._call("_open", run, job, delivered))

    def _write(self, rows: Sequence[Row]) -> None:
        self._call("_write", rows)

    def _close(self, finished: bool) -> None:
        self._call("_close", finished)
        if self._process is not None:
            self._process.wait(_CALL_TIMEOUT)
        self._drop()

    def _drop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.wait()
            self._connection.close()

    def _call(self, method: str, *arguments: object) -> Any:  # noqa: ANN401
        self._connection.send((method, arguments))
        if not self._connection.poll(_CALL_TIMEOUT):
            raise TimeoutError(f"it has not answered for {_CALL_TIMEOUT} s")
        try:
            error, result = self._connection.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError("its process has died") from None
        if error:
            raise RuntimeError(error)
        return result


def serve(descriptor: int, trainer: int) -> None:
    """Is the main function of a ProcessWriter's process."""

    def limit_life() -> None:
        while os.getppid() == trainer:
            time.sleep(1)
        signal.alarm(_CALL_TIMEOUT)

    threading.Thread(target=limit_life, daemon=True).start()
    connection = Connection(descriptor)
    writer: Writer = connection.recv()
    method, is_open = "", False
    with contextlib.suppress(EOFError, ConnectionError):
        while method != "_close":
            method, arguments = connection.recv()
            try:
                reply = None, getattr(writer, method)(*arguments)
                is_open = method != "_close"
            except Exception as error:
                reply = f"{type(error).__name__}: {error}", None  # type: ignore[assignment]
            connection.send(reply)
    if is_open:
        # The trainer is gone, and nobody reads this process's output any more.
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        writer._close(finished=False)
