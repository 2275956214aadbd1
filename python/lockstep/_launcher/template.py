"""Makes this process a template, whose forks the worker runs as a job's processes.

The other end is worker/daemon/template_process.cc. The template sends "ready", or why it is not. A
request brings the two output pipes, and has these fields between NULs: the folder, the cores, the
number of the script's words, those words, and the environment. The answer is the fork's pid, and a
socket on which the fork waits to be told that it may go.
"""

import contextlib
import ctypes
import gc
import itertools
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator

from . import preload
from .script import Script

# A template that has imported too much starts anew, and leaves itself a note in this variable: the
# number of statements that were safe, whether torch is, and the reason.
_NOTE = "LOCKSTEP_TEMPLATE_NOTE"
# OpenMP turns these into a list of cores when it is loaded.
_BINDING_VARIABLES = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"}
_LARGEST_REQUEST = 1 << 20
# A pipe takes this much without a reader.
_MOST_OUTPUT = 1 << 15
_PR_SET_PDEATHSIG = 1


def serve(descriptor: int, script: Script) -> None:
    """Returns only in a fork."""
    for name in _BINDING_VARIABLES & os.environ.keys():
        os.write(descriptor, f"{name} would bind all forks to the template's cores".encode())
        sys.exit()
    note = os.environ.pop(_NOTE, None)
    first_environment = dict(os.environb)
    try:
        with _keeping_output() as printed:
            reason = _preload(script, note)
    except Exception as error:
        os.write(descriptor, f"its template has failed with {error!r}".encode(errors="replace"))
        raise
    from_imports = dict(os.environb.items() - first_environment.items())
    gc.freeze()

    with socket.socket(fileno=descriptor) as worker:
        worker.send(b"ready")
        request, pipes = _await_fork(worker)
    folder, cores, count, *rest = request.split(b"\0")
    # A restart may add arguments.
    script.set_arguments([*map(os.fsdecode, rest[: int(count)])])
    _become_fresh([folder, cores, *rest[int(count) :]], pipes, from_imports)
    for stream, text in enumerate(printed, 1):
        os.write(stream, text)
    # A first start is no slower than it ever was, so only a restart is worth a remark.
    if reason and os.environ.get("TORCHELASTIC_RESTART_COUNT") != "0":
        print(f"lockstep: this script starts slowly, since {reason}", file=sys.stderr)


@contextlib.contextmanager
def _keeping_output() -> Iterator[list[bytes]]:
    """Collects what the imports print to the two streams, for each fork to print again."""
    printed: list[bytes] = []
    for stream in (1, 2):
        with tempfile.TemporaryFile(dir=os.environ["LOCKSTEP_SCRATCH"]) as file:
            os.dup2(file.fileno(), stream)
    yield printed
    sys.stdout.flush()
    sys.stderr.flush()
    printed += [os.pread(stream, _MOST_OUTPUT, 0) for stream in (1, 2)]


def _preload(script: Script, note: str | None) -> str | None:
    """Returns why the script is left with slow imports, if it is."""
    limit, with_torch, reason = note.split(" ", 2) if note else ("", "", None)
    environment = dict(os.environ)
    importer, scan = preload.Importer(), preload.Scan(script)
    safe = itertools.islice(scan, int(limit) if limit else None)
    extras = [preload.WITH_COMPILER] if with_torch else []
    for count, statement in enumerate(itertools.chain(safe, extras)):
        if fault := importer.run(statement):
            try_torch = (
                not note and "_dynamo" not in statement and importer.has_imported_torch_as_is()
            )
            environment[_NOTE] = f"{count} {'torch' * try_torch} '{statement}' {fault}"
            os.execve(sys.executable, script.launcher_command, environment)
    return reason or scan.obstacle


def _await_fork(worker: socket.socket) -> tuple[bytes, list[int]]:
    """Returns only in a fork that the worker has adopted, with the request for it."""
    while True:
        request, pipes, _, _ = socket.recv_fds(worker, _LARGEST_REQUEST, 2)
        if not request:
            os._exit(0)
        outer, inner = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with inner:
            if (go_between := os.fork()) == 0:
                outer.close()
                if os.fork() != 0:
                    os._exit(0)
                os.setsid()
                inner.send(b"%d" % os.getpid())
                if inner.recv(16) != b"go":
                    os._exit(1)
                return request, pipes
        with outer:
            os.waitpid(go_between, 0)
            socket.send_fds(worker, [outer.recv(16)], [outer.fileno()])
        for pipe in pipes:
            os.close(pipe)


def _become_fresh(fields: list[bytes], pipes: list[int], from_imports: dict[bytes, bytes]) -> None:
    folder, cores, *entries = fields
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    for stream, pipe in enumerate(pipes, 1):
        os.dup2(pipe, stream)
        os.close(pipe)
    if folder:
        os.chdir(folder)
    with contextlib.suppress(OSError):
        os.sched_setaffinity(
            0, map(int, cores.split()) if cores else os.sched_getaffinity(os.getppid())
        )

    environment = dict(entry.partition(b"=")[::2] for entry in entries if entry.find(b"=") > 0)
    # The worker finds a trainer's processes through /proc/PID/environ, which shows this memory.
    libc.getenv.restype = ctypes.c_void_p
    room = len(os.environb[b"LOCKSTEP_TRAINER"])
    trainer = environment[b"LOCKSTEP_TRAINER"].ljust(room, b"\0")
    ctypes.memmove(libc.getenv(b"LOCKSTEP_TRAINER"), trainer, room)
    os.environb.clear()
    os.environb.update(environment | from_imports)

    # Python's own generator is seeded anew by the fork.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
