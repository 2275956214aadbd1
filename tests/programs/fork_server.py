"""Runs Python scripts in forks of a process that has imported PyTorch, which saves seconds each.

usage: fork_server.py serve SOCKET
       fork_server.py run SOCKET SCRIPT ARGUMENT...

The second stands in for the script's process. The fork gets its environment, folder and streams,
and neither outlives the other.
"""

import marshal
import os
import socket
import sys

REQUEST_BYTES = 1 << 17


def stand_in(address, *arguments):
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(address)
    folder = os.open(".", os.O_RDONLY)
    socket.send_fds(connection, [marshal.dumps((arguments, dict(os.environ)))], [0, 1, 2, folder])
    if status := connection.recv(1):
        os._exit(status[0])
    os.kill(os.getpid(), 9)


def run_script(connection):
    import atexit
    import runpy
    import threading

    request, (*streams, folder), _, _ = socket.recv_fds(connection, REQUEST_BYTES, 4)
    arguments, environment = marshal.loads(request)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.fchdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    threading.Thread(target=lambda: (connection.recv(1), os._exit(1)), daemon=True).start()
    sys.argv = list(arguments)
    status = 0
    try:
        runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as request:
        status = request.code or 0
    except BaseException as error:
        sys.last_value = error
        sys.excepthook(type(error), error, error.__traceback__)
        status = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    connection.send(bytes([status]))


def serve(address):
    import ctypes
    import gc
    import importlib.util
    import signal
    from pathlib import Path

    # An optimizer imports the compiler. Our package reads its environment when it is imported.
    for module in ("torch._dynamo", "torch.nn.utils.prune"):
        importlib.import_module(module)
    ctypes.CDLL(next(Path(importlib.util.find_spec("lockstep").origin).parent.glob("_native*.so")))
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        print("ready", flush=True)
        while True:
            with listener.accept()[0] as connection:
                if os.fork() == 0:
                    try:
                        listener.close()
                        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                        run_script(connection)
                    finally:
                        os._exit(0)


if __name__ == "__main__":
    {"serve": serve, "run": stand_in}[sys.argv[1]](*sys.argv[2:])
