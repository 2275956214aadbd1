"""The backend with which pip builds Lockstep: scikit-build-core, with the tools that ./dev uses.

scikit-build-core does the build itself. This wrapper adds three things that no setting of it can:

- It builds for the PyTorch that the user has, and never installs one. libtorch keeps no binary
  interface between versions, so a `torch` among the build requirements would be the wrong one.
- It fetches the compiler, gRPC and Abseil from conda-forge. Build requirements can name only
  packages on PyPI.
- It puts that PyTorch into the wheel's version, so that wheels for two of them differ in name.

Beside scikit-build-core's settings it takes two of its own, as in `pip install -C tools=own`:

    python=PATH  the interpreter that has PyTorch, if the installer builds with another
    tools=own    fetch nothing, and build with the compiler and libraries that CMake finds
"""

import contextlib
import json
import os
import platform
import stat
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch_builds
from scikit_build_core import build as skbuild
from scikit_build_core.build import build_sdist, get_requires_for_build_sdist

__all__ = [
    "build_sdist",
    "build_wheel",
    "dynamic_metadata",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, Any]

ROOT = Path(__file__).resolve().parents[2]
# The wheel needs glibc 2.28 and the libstdc++ of GCC 11. manylinux has both from this glibc on.
GLIBC = (2, 34)


def tell_user(*messages: str) -> None:
    """pip hides what a backend prints, so this writes to pip's own standard error where it can."""
    text = "".join(f"lockstep: {message}\n" for message in messages)
    with contextlib.suppress(OSError):
        installer_stderr = Path(f"/proc/{os.getppid()}/fd/2")
        mode = installer_stderr.stat().st_mode
        # If its standard error is a file, the installer would write over the text.
        if stat.S_ISCHR(mode) or stat.S_ISFIFO(mode):
            descriptor = os.open(installer_stderr, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
            with os.fdopen(descriptor, "w") as stream:
                stream.write(f"\n{text}" if stream.isatty() else text)  # Ends pip's spinner line.
            return
    sys.stderr.write(text)


def refuse(message: str) -> NoReturn:
    sys.exit(f"lockstep: {message}")


def find_torch(python: str) -> torch_builds.Installed:
    try:
        # -E undoes the isolation in which pip builds a package.
        found = json.loads(subprocess.check_output([python, "-E", torch_builds.__file__]))
    except (OSError, subprocess.CalledProcessError) as error:
        refuse(f"cannot ask {python} for its PyTorch: {error}")
    if found is None:
        refuse(
            f"it is built for the PyTorch that you have, and {python} has none. Run "
            "`pip install torch` first. If your installer builds in an environment of its own, as "
            "uv does, name your interpreter with `-C python=PATH`."
        )
    torch = torch_builds.Installed(**found)
    if torch_builds.release(torch.build) < torch_builds.release(torch_builds.OLDEST):
        refuse(
            f"it needs PyTorch {torch_builds.OLDEST} or later, but {python} has "
            f"{torch.build}. Run `pip install --upgrade torch` first."
        )
    return torch


def check_system() -> None:
    library, version = platform.libc_ver()
    if platform.machine() != "x86_64" or library != "glibc":
        refuse("its build tools are for x86-64 Linux with glibc; pass `-C tools=own` to use yours.")
    if tuple(map(int, version.split("."))) < GLIBC:
        refuse(
            f"its wheel needs glibc {GLIBC[0]}.{GLIBC[1]}, as in RHEL 9, but this system has "
            f"{version}. Install the conda package, as docs/install.md says."
        )


def enter_toolchain() -> None:
    """Activates the conda environment `package` in this process. The first call creates it."""
    script = """
        set -euo pipefail
        source "$0"
        activate package
        export CXX=g++ CMAKE_PREFIX_PATH=$CONDA_PREFIX CMAKE_CXX_COMPILER_LAUNCHER=ccache
        export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(build_jobs)}
        env -0
    """
    command = ["bash", "-c", script, str(ROOT / "tools/toolchain.sh")]
    result = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if result.returncode != 0:
        refuse("cannot get the build tools from conda-forge; pass `-C tools=own` to use yours.")
    for entry in result.stdout.split(b"\0")[:-1]:
        name, _, value = entry.partition(b"=")
        os.environb[name] = value
    # pip clones into a new folder each time, so the compiler cache must ignore the folder.
    os.environ["CCACHE_BASEDIR"] = str(ROOT)
    os.environ["CCACHE_SLOPPINESS"] = "pch_defines,time_macros"


class Build:
    """The decisions about one build. pip runs each hook in a new process, so each makes its own."""

    def __init__(self, settings: Settings | None) -> None:
        self.settings = dict(settings or {})
        self.python = self.settings.pop("python", sys.executable)
        tools = self.settings.pop("tools", None)
        if tools not in (None, "own"):
            refuse(f"`-C tools={tools}` is unknown; say `-C tools=own`, or nothing.")
        self.torch = find_torch(self.python)
        # conda's PyTorch shares its environment's Protobuf, so our gRPC must come from there too.
        self.fetches_tools = self.torch.from_pip and tools is None
        if self.fetches_tools:
            check_system()

    def prepare(self) -> Settings:
        """Sets this process up for scikit-build-core, and returns the settings for that."""
        os.environ["LOCKSTEP_WHEEL_LABEL"] = torch_builds.label(self.torch.build)
        settings = {"cmake.define.LOCKSTEP_TORCH_PYTHON": self.python}
        if self.fetches_tools:
            enter_toolchain()
            python = f"cp{sys.version_info.major}{sys.version_info.minor}"
            system = f"manylinux_{GLIBC[0]}_{GLIBC[1]}_x86_64"
            settings["wheel.tags"] = f"{python}-{python}{sys.abiflags}-{system}"
        return settings | self.settings


def dynamic_metadata(settings: Mapping[str, str], _project: Mapping[str, Any]) -> dict[str, str]:
    """Gives scikit-build-core the version. A source archive's version names no PyTorch."""
    label = os.environ.get("LOCKSTEP_WHEEL_LABEL")
    return {"version": f"{settings['version']}+{label}" if label else settings["version"]}


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    build = Build(config_settings)
    tell_user(
        f"building for PyTorch {build.torch.build} in {build.torch.folder}, which stays as it is",
        "getting a compiler, gRPC and the rest from conda-forge; 1 GB, kept for the next time"
        if build.fetches_tools
        else "using your own compiler and libraries; docs/install.md lists those that are needed",
    )
    requires: list[str] = skbuild.get_requires_for_build_wheel(build.prepare())
    if build.torch.from_pip and not build.fetches_tools:
        requires.append("patchelf>=0.19")
    return requires


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings | None = None
) -> str:
    settings = Build(config_settings).prepare()
    return str(skbuild.prepare_metadata_for_build_wheel(metadata_directory, settings))


def build_wheel(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    build = Build(config_settings)
    if caution := torch_builds.caution(build.torch.build):
        tell_user(f"warning: {caution}")
    tell_user(
        "compiling, which first takes about ten minutes on two cores; `pip -v` shows each file"
    )
    # The compiler cache sees the same relative paths only if the folder is always in this place.
    parent = ROOT if os.access(ROOT, os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="build-wheel-", dir=parent) as folder:
        settings = {"build-dir": folder} | build.prepare()
        return str(skbuild.build_wheel(wheel_directory, settings, metadata_directory))
