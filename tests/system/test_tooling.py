"""./dev's set-up, the install rules and the benchmark."""

import shutil
import subprocess
import sys

import pytest
from harness import write_job
from programs import BUILD, ROOT, TIMEOUT, environment


def call(*command, **options):
    return subprocess.run(
        command, capture_output=True, text=True, timeout=5 * TIMEOUT, check=False, **options
    )


@pytest.fixture
def bare(tmp_path):
    """Runs toolchain.sh where only basic tools exist, and the scripts that the test adds."""
    tools = tmp_path / "bin"
    tools.mkdir()
    for name in [
        "basename",
        "chmod",
        "cut",
        "dirname",
        "flock",
        "mkdir",
        "mv",
        "rm",
        "sha256sum",
        "touch",
        "uname",
    ]:
        (tools / name).symlink_to(shutil.which(name))

    def run_function(function, **scripts):
        for name, body in scripts.items():
            (tools / name).write_text(f"#!/bin/sh\n{body}\n")
            (tools / name).chmod(0o755)
        script = f'set -euo pipefail; source "$0"; {function}'
        env = {"PATH": str(tools), "LOCKSTEP_CACHE": str(tmp_path / "the cache")}
        return call(shutil.which("bash"), "-c", script, ROOT / "tools/toolchain.sh", env=env)

    return run_function


def test_download_with_the_wrong_checksum_is_never_run(tmp_path, bare):
    result = bare(
        "ensure_environment cpu", curl='while [ "$1" != --output ]; do shift; done; echo evil >"$2"'
    )
    assert result.returncode == 1
    assert "wrong checksum" in result.stderr
    assert list((tmp_path / "the cache/bin").iterdir()) == []


@pytest.mark.parametrize(
    ("manager", "verb"), [("micromamba", "create"), ("mamba", "env"), ("conda", "env")]
)
def test_package_manager_on_the_path_is_used_once(tmp_path, bare, manager, verb):
    fake = f'echo "$1" >>{tmp_path}/calls; while [ "$1" != --prefix ]; do shift; done; mkdir "$2"'
    result = bare("ensure_environment cpu; ensure_environment cpu", **{manager: fake})
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "calls").read_text() == f"{verb}\n"


def test_driver_selects_the_cuda_toolchain(bare):
    assert bare("choose_toolchain", **{"nvidia-smi": "echo GPU 0"}).stdout == "cuda\n"


def test_installed_programs_train_without_the_build_tree(tmp_path):
    prefix = tmp_path / "installed"
    assert call("cmake", "--install", BUILD, "--prefix", prefix).returncode == 0
    env = environment(PATH="/usr/bin:/bin")
    for program in (prefix / "bin").iterdir():
        assert str(BUILD) not in call("ldd", program, env=env).stdout
    assert "libtorch" not in call("ldd", prefix / "bin/lockstep", env=env).stdout
    assert (
        "succeeded"
        in call(prefix / "bin/lockstep", "run", write_job(tmp_path / "job"), env=env).stdout
    )


def test_benchmark_prints_every_contender():
    command = [
        sys.executable,
        ROOT / "bench/step_time.py",
        "--rounds=1",
        "--steps=2",
        "--workload=mlp",
    ]
    env = environment()
    result = call(*command, env=env | {"PATH": f"{BUILD}/bin:{env['PATH']}"})
    assert result.returncode == 0, result.stderr
    times, ratios = (
        line.split()[1:] for line in result.stdout.splitlines() if line.startswith("mlp")
    )
    ours, stock, tuned, floor = map(float, times[::4])
    assert list(map(float, ratios)) == pytest.approx(
        [stock / ours, tuned / ours, ours / floor], abs=0.03, rel=0.02
    )
