"""The fork server for Python. It imports PyTorch once, and each fork then acts as `python ...`.

client.cc starts it, with the library of server.cc loaded.
"""

import atexit
import compileall
import ctypes
import gc
import importlib
import importlib.util
import io
import itertools
import os
import runpy
import sys
import threading
from pathlib import Path

# Asking CUDA itself whether there is a GPU would keep the forks from using it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import numpy as np
import torch

# Every optimizer imports the compiler. The others are what the tests' programs import.
PRELOADED = ("torch._dynamo", "torch.distributed.run", "torch.nn.utils.prune", "pytest")


def preload():
    for module in PRELOADED:
        importlib.import_module(module)
    # Our package reads its environment when it is imported, so it is only made quick to import.
    if package := importlib.util.find_spec("lockstep"):
        folder = Path(package.origin).parent
        for initializer in folder.glob("*/__init__.py"):  # compile_dir() would not follow links.
            compileall.compile_dir(initializer.parent, quiet=2)
        compileall.compile_dir(folder, maxlevels=0, quiet=2)
        ctypes.CDLL(next(folder.glob("_native*.so")))
    gc.freeze()


def serve():
    """Returns only in a fork, with the arguments of its `python` command."""
    process = ctypes.PyDLL(None)
    process.ServeForks.restype = ctypes.POINTER(ctypes.c_char_p)
    process.PyOS_BeforeFork()
    arguments = process.ServeForks()
    process.PyOS_AfterFork_Child()

    def strings(array):
        return [*map(os.fsdecode, itertools.takewhile(lambda text: text is not None, array))]

    variables = strings(ctypes.POINTER(ctypes.c_char_p).in_dll(process, "environ"))
    os.environ.clear()
    os.environ.update(entry.split("=", 1) for entry in variables)
    return strings(arguments)[1:]


def renew_process_state(unbuffered):
    """Redoes what a new interpreter derives from its streams, its environment and chance."""

    def output(descriptor, errors):
        file = open(descriptor, "wb", 0 if unbuffered else -1, closefd=False)  # noqa: SIM115
        by_line = descriptor == 2 or file.isatty()
        return io.TextIOWrapper(file, "utf-8", errors, None, by_line, unbuffered)

    sys.stdout = sys.__stdout__ = output(1, "surrogateescape")
    sys.stderr = sys.__stderr__ = output(2, "backslashreplace")
    sys.dont_write_bytecode = bool(os.environ.get("PYTHONDONTWRITEBYTECODE"))
    np.random.seed()
    torch.default_generator.seed()


def run(arguments):
    """Runs `SCRIPT ...` or `-m MODULE ...`. A new interpreter takes any other command."""
    if arguments[0] == "-m":
        sys.argv, sys.path[0] = arguments[1:], str(Path.cwd())
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments[0].endswith(".py"):
        sys.argv, sys.path[0] = arguments, str(Path(arguments[0]).resolve().parent)
        runpy.run_path(arguments[0], run_name="__main__")
    else:
        os.execv(sys.executable, [sys.executable, "-u", *arguments])


def exit_status(arguments):
    try:
        run(arguments)
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        sys.last_value = error
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    return 0


def main():
    preload()
    arguments = serve()
    flagged = arguments[0] == "-u"
    renew_process_state(unbuffered=flagged or bool(os.environ.get("PYTHONUNBUFFERED")))
    status = exit_status(arguments[flagged:])
    # It ends as the interpreter would, but leaves the modules standing, which saves a second.
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    main()
