"""A wheel's `lockstep-trainer`, which starts the real one on the PyTorch of this Python.

It is installed among the scripts, where its entry point finds it without a PYTHONPATH, even after
`pip install --target`. A `#!python` script would fail where the interpreter's path has a space.
"""

import importlib.util
import os
import runpy
import signal
import sys
from pathlib import Path
from typing import NoReturn

# A worker takes this status to mean that another attempt would be of no use.
CANNOT_EXECUTE = 126


def refuse(reason: str) -> NoReturn:
    print(reason, file=sys.stderr)
    sys.exit(CANNOT_EXECUTE)


def find_package() -> Path:
    in_target = Path(__file__).parents[1] / "lockstep"
    if (in_target / "lib/lockstep-trainer").exists():
        return in_target
    spec = importlib.util.find_spec("lockstep")
    if spec is None or spec.origin is None:
        refuse(f"{sys.executable} does not find the package lockstep; install it again")
    return Path(spec.origin).parent


def main() -> None:
    # Importing these two files would import the package, and so torch, which takes seconds.
    package = find_package()
    built_for = runpy.run_path(str(package / "_build.py"))["TORCH_VERSION"]
    builds = runpy.run_path(str(package / "_torch_builds.py"))

    torch = builds["find"]()
    if misfit := builds["misfit"](built_for, torch):
        refuse(misfit)

    library = Path(torch.folder, "lib/libtorch_cpu.so")
    if not torch.from_pip:
        # In conda's package this is a link, and the libraries that it needs lie beside its target.
        library = library.resolve()
    folders = filter(None, [str(library.parent), os.environ.get("LD_LIBRARY_PATH")])
    os.environ["LD_LIBRARY_PATH"] = ":".join(folders)
    # Python ignores these signals, and the trainer would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = str(package / "lib/lockstep-trainer")
    os.execv(program, [program, *sys.argv[1:]])
