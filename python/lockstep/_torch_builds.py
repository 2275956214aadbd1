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
    build: str
    folder: str
    from_pip: bool


def find() -> Installed | None:
    """The PyTorch that `import torch` would give."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    folder = Path(spec.origin).parent
    if not (folder / "version.py").exists():
        return None
    facts = runpy.run_path(str(folder / "version.py"))
    device = "cu" + facts["cuda"].replace(".", "") if facts["cuda"] else "cpu"
    build = f"{facts['__version__'].partition('+')[0]}+{device}"
    # conda's package only links to the libraries of its environment.
    library = folder / "lib/libtorch_cpu.so"
    return Installed(build, str(folder), from_pip=library.exists() and not library.is_symlink())


def release(build: str) -> tuple[int, int]:
    major, minor, *_ = re.findall(r"\d+", build)
    return int(major), int(minor)


def label(build: str) -> str:
    """What a wheel's version ends with, such as "torch2.11.cu130"."""
    return "torch{}.{}.{}".format(*release(build), build.partition("+")[2])


def misfit(built_for: str, installed: Installed | None) -> str | None:
    """Why a Lockstep that was built for one PyTorch cannot use the other, and the cure."""
    kind = {"": "", "cpu": "a CPU build of "}.get(built_for.partition("+")[2], "a CUDA build of ")
    wanted = "{}torch=={}.{}.*".format(kind, *release(built_for))
    fact = f"this Lockstep was built for torch {built_for}"
    if installed is None:
        return f"{fact}, but this Python has none; install {wanted}"
    # Lockstep calls nothing of CUDA's directly, so one version of that is as good as another.
    same_kind = not kind or built_for.endswith("+cpu") == installed.build.endswith("+cpu")
    if same_kind and release(built_for) == release(installed.build):
        return None
    cure = f"install {wanted}"
    if release(installed.build) >= release(OLDEST):
        cure += ", or build Lockstep for yours: pip install path/to/the/lockstep/checkout"
    return f"{fact}, but {installed.build} is installed; {cure}"


def caution(build: str) -> str | None:
    """The warning for a PyTorch that is newer than the tested ones."""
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
