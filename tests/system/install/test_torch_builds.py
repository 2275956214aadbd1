"""Which PyTorch a Lockstep is for, and what it says beside another. Nothing here is compiled."""

import json
import runpy
import shutil
import signal
import subprocess
import sys

import pytest
from harness.fake_torch import fake_torch
from harness.programs import ROOT, TIMEOUT

PACKAGE = ROOT / "python/lockstep"
BUILDS = runpy.run_path(str(PACKAGE / "_torch_builds.py"))
TRAINER = '#!/bin/sh\necho "$@"; echo "$LD_LIBRARY_PATH"; grep SigIgn /proc/$$/status\n'


def python(folder, *arguments, **variables):
    """Runs one whose only packages are those in folder/site."""
    return subprocess.run(
        [sys.executable, "-S", *arguments],
        env={"PYTHONPATH": str(folder / "site"), "PATH": "/usr/bin:/bin"} | variables,
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        check=False,
    )


def install(packages, scripts, built_for):
    """Lays out the part of a wheel that checks PyTorch, with a script for the real trainer."""
    package = packages / "lockstep"
    (package / "lib").mkdir(parents=True)
    for name in ("_torch_builds.py", "_torch_version.py"):
        shutil.copy(PACKAGE / name, package)
    (package / "__init__.py").write_text("from . import _torch_version")
    (package / "_build.py").write_text(f"TORCH_VERSION = {built_for!r}")
    (package / "lib/lockstep-trainer").write_text(TRAINER)
    (package / "lib/lockstep-trainer").chmod(0o755)
    scripts.mkdir()
    shutil.copy(ROOT / "tools/wheel/_lockstep_trainer.py", scripts)
    (scripts / "lockstep-trainer").write_text("from _lockstep_trainer import main; main()")
    return scripts / "lockstep-trainer"


@pytest.mark.parametrize(
    ("version", "cuda", "label"),
    [
        ("2.11.0+cu130", "13.0", "torch2.11.cu130"),
        ("2.14.1", None, "torch2.14.cpu"),
        ("2.17.0.dev20270101+cpu", None, "torch2.17.cpu"),
        ("2.10.0a0+b558c98.nv25.11", "12.9", "torch2.10.cu129"),
    ],
)
def test_version_names_the_release_and_the_device(tmp_path, version, cuda, label):
    fake_torch(tmp_path / "site", version, cuda)
    found = json.loads(python(tmp_path, PACKAGE / "_torch_builds.py").stdout)
    assert BUILDS["label"](found["build"]) == label


@pytest.mark.parametrize(
    ("built_for", "torch", "ending"),
    [
        ("2.11.0+cu130", None, "this Python has none; install a CUDA build of torch==2.11.*"),
        ("2.11.0", ("2.9.1",), "2.9.1+cpu is installed; install torch==2.11.*"),
        (
            "2.11.0+cu130",
            ("2.16.0+cu132", "13.2"),
            "2.16.0+cu132 is installed; install a CUDA build of torch==2.11.*{or_build}",
        ),
        (
            "2.11.0+cu130",
            ("2.11.0+cpu",),
            "2.11.0+cpu is installed; install a CUDA build of torch==2.11.*{or_build}",
        ),
        (
            "2.11.0+cpu",
            ("2.11.0+cu130", "13.0"),
            "2.11.0+cu130 is installed; install a CPU build of torch==2.11.*{or_build}",
        ),
    ],
)
def test_module_and_trainer_refuse_another_pytorch_alike(tmp_path, built_for, torch, ending):
    trainer = install(tmp_path / "site", tmp_path / "bin", built_for)
    if torch:
        fake_torch(tmp_path / "site", *torch)
    or_build = ", or build Lockstep for yours: pip install path/to/the/lockstep/checkout"
    message = f"this Lockstep was built for torch {built_for}, but {ending}\n"
    message = message.format(or_build=or_build)

    assert python(tmp_path, "-c", "import lockstep").stderr.endswith(f"ImportError: {message}")
    result = python(tmp_path, trainer, "train")
    assert (result.returncode, result.stdout, result.stderr) == (126, "", message)


@pytest.mark.parametrize(("packages", "scripts"), [("site", "bin"), ("target", "target/bin")])
def test_trainer_starts_on_a_pytorch_that_fits_without_importing_it(tmp_path, packages, scripts):
    trainer = install(tmp_path / packages, tmp_path / scripts, "2.11.0+cu130")
    torch = fake_torch(tmp_path / "site", "2.11.1+cu128", "12.8")
    (torch / "__init__.py").write_text("raise SystemExit('imported')")
    result = python(tmp_path, trainer, "export", "a", "b", LD_LIBRARY_PATH="/driver")
    arguments, path, ignored = result.stdout.splitlines()
    assert (arguments, path) == ("export a b", f"{torch}/lib:/driver")
    assert not int(ignored.split()[1], 16) & 1 << (signal.SIGPIPE - 1)


@pytest.mark.parametrize(
    ("version", "warnings"), [(f"{BUILDS['NEWEST_TESTED']}.1", 0), ("2.100.0", 1), ("3.0.0", 1)]
)
def test_untested_pytorch_is_tried_with_a_warning(tmp_path, version, warnings):
    install(tmp_path / "site", tmp_path / "bin", version)
    fake_torch(tmp_path / "site", version)
    result = python(tmp_path, "-c", "import sys, lockstep; sys.modules['torch']")
    assert result.returncode == 0
    assert result.stderr.count(f"not with {version}") == warnings
