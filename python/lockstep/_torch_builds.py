"""Tells builds of PyTorch apart: libtorch keeps no binary interface between minor versions.

A build is written as "2.11.0+cu130" or "2.11.0+cpu". The wheel's backend, CMake and the built-in
trainer's launcher run this file by itself, so it imports neither torch nor the rest of the package.
"""

import importlib.util
import re
import runpy
from pathlib import Path
from typing import NamedTuple

OLDEST = "2.10"
NEWEST_TESTED = "2.16"


class Installed(NamedTuple):
    """An installation of PyTorch."""

    build: str
    folder: str
    from_pip: bool


def find() -> Installed | None:
    """Returns the PyTorch that `import torch` would load, without loading it."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    folder = Path(spec.origin).parent
    if not (folder / "version.py").exists():
        return None
    version_file = runpy.run_path(str(folder / "version.py"))
    device = "cu" + version_file["cuda"].replace(".", "") if version_file["cuda"] else "cpu"
    build = f"{version_file['__version__'].partition('+')[0]}+{device}"
    # conda's package only links to the libraries of its environment.
    library = folder / "lib/libtorch_cpu.so"
    return Installed(build, str(folder), from_pip=library.exists() and not library.is_symlink())


def release(build: str) -> tuple[int, int]:
    """Returns the major and the minor version."""
    major, minor, *_ = re.findall(r"\d+", build)
    return int(major), int(minor)


def label(build: str) -> str:
    """Returns the local part of a wheel's version, such as "torch2.11.cu130"."""
    return "torch{}.{}.{}".format(*release(build), build.partition("+")[2])


def misfit(built_for: str, installed: Installed | None) -> str | None:
    """Returns an error message if a Lockstep built for `built_for` cannot use `installed`."""
    kind = {"": "", "cpu": "a CPU build of "}.get(built_for.partition("+")[2], "a CUDA build of ")
    wanted = "{}torch=={}.{}.*".format(kind, *release(built_for))
    intro = f"this Lockstep was built for torch {built_for}"
    if installed is None:
        return f"{intro}, but this Python has none; install {wanted}"
    # Lockstep never calls CUDA directly, so any version of CUDA will do.
    same_kind = not kind or built_for.endswith("+cpu") == installed.build.endswith("+cpu")
    if same_kind and release(built_for) == release(installed.build):
        return None
    remedy = f"install {wanted}"
    if release(installed.build) >= release(OLDEST):
        remedy += ", or build Lockstep for yours: pip install path/to/the/lockstep/checkout"
    return f"{intro}, but {installed.build} is installed; {remedy}"


def caution(build: str) -> str | None:
    """Returns a warning if this PyTorch is newer than the tested ones."""
    if release(build) <= release(NEWEST_TESTED):
        return None
    return (
        f"Lockstep is tested with torch {OLDEST} to {NEWEST_TESTED}, not with {build}; "
        "`lockstep selftest` shows whether it works"
    )


if __name__ == "__main__":
    import json

    found = find()
    print(json.dumps(found and found._asdict()))
