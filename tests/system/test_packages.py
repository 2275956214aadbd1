"""Builds each package from a clone of HEAD, removes the clone, and trains with what was installed.

They need PyPI and conda-forge, 15 GB of disk, and a python3.11 or later outside the toolchain:
LOCKSTEP_SYSTEM_PYTHON, or else /usr/bin/python3.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import write_job
from programs import ROOT, Events
from services import s3_server

pytestmark = pytest.mark.slow

SYSTEM_PYTHON = os.environ.get("LOCKSTEP_SYSTEM_PYTHON", "/usr/bin/python3")
# The caller's, less the toolchain.
PLAIN = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("CONDA_", "PYTHON")) and sys.prefix not in value
} | {
    "PATH": ":".join(
        p for p in os.environ["PATH"].split(":") if not p.startswith((sys.prefix, str(ROOT)))
    )
}
RESNET = """
import os, signal, sys
from pathlib import Path
import grpc, torch, torchvision
import lockstep

grpc.server(None).start()
torch.manual_seed(0)
model = torchvision.models.resnet18(num_classes=10)
data = torchvision.datasets.FakeData(32, (3, 32, 32), transform=torchvision.transforms.ToTensor())
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
run = lockstep.Run(model, optimizer, data, global_batch=8, micro_batch=4, reproducible=True)
for step in run.steps(lambda b: torch.nn.functional.cross_entropy(model(b[0]), b[1]), max_steps=8):
    optimizer.step()
    if step.number == 3 and run.is_leader and sys.argv[1:] and not Path("died").exists():
        Path("died").touch()
        os.kill(os.getpid(), signal.SIGKILL)
Path("maps").write_text(Path("/proc/self/maps").read_text())
"""


def call(*command, cwd=None, env=PLAIN):
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]
    return result.stdout


def build(folder, *what):
    clone = folder / "clone"
    call("git", "clone", ROOT, clone)
    call(clone / "dev", "package", *what)
    dist = (clone / "dist").rename(folder / "dist")
    shutil.rmtree(clone)
    return dist


def train(prefix, folder, *arguments, **variables):
    folder.mkdir(exist_ok=True)
    env = {"PATH": "/usr/bin:/bin", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    env |= variables
    events = Events.parse(
        call(prefix / "bin/lockstep", "run", "--json", *arguments, cwd=folder, env=env).splitlines()
    )
    assert events.finished["state"] == "succeeded"
    return events


def check_every_kind_of_job(prefix, folder):
    assert train(prefix, folder, "-w2", write_job(folder / "built-in")).finished["step"] == 20
    with s3_server(folder / "s3") as storage:
        remote = write_job(folder / "remote", checkpoint={"dir": "s3://bucket/job"})
        assert (
            train(prefix, folder, "-w1", remote, **storage)
            .finished["checkpoint"]
            .startswith("s3://")
        )
    for script in ("textbook_run.py", "textbook_ddp.py"):
        shutil.copy(ROOT / "examples" / script, folder)
        train(prefix, folder, "--nproc-per-node=2", script, 1, f"{script}.pt")
        assert (folder / f"{script}.pt").exists()


def test_wheel(tmp_path):
    venv = tmp_path / "venv"
    call(SYSTEM_PYTHON, "-m", "venv", venv)
    call(venv / "bin/pip", "install", "torch<2.15", "torchvision", "grpcio")
    (wheel,) = build(tmp_path, "wheel", venv / "bin/python").glob("*.whl")
    call(venv / "bin/pip", "install", wheel)
    check_every_kind_of_job(venv, tmp_path)
    assert list(venv.glob("lib/*/site-packages/lockstep/lib/licences/libgrpc/LICENSE*"))

    (tmp_path / "resnet18.py").write_text(RESNET)
    expected = train(venv, tmp_path / "calm", tmp_path / "resnet18.py")
    events = train(
        venv, tmp_path / "rough", "-w2", "--set=workers.min=2", tmp_path / "resnet18.py", "die"
    )
    assert "SIGKILL" in events.values("generation", "reason")[1]
    assert events.finished["weights_hash"] == expected.finished["weights_hash"]

    loaded = {
        Path(line.split()[-1])
        for line in (tmp_path / "rough/maps").read_text().splitlines()
        if ".so" in line
    }
    assert not [path for path in loaded if Path(sys.prefix).parent in path.parents]
    (nccl,) = (path for path in loaded if path.name.startswith("libnccl"))
    assert nccl.parts[-4:-1] == ("nvidia", "nccl", "lib")
    (protobuf,) = (path for path in loaded if path.name.startswith("libprotobuf"))
    symbols = call(shutil.which("nm"), "--dynamic", "--defined-only", protobuf).splitlines()
    assert {line.endswith("_lockstep") for line in symbols if "protobuf" in line} == {True}

    other = tmp_path / "other"
    call(SYSTEM_PYTHON, "-m", "venv", other)
    call(other / "bin/pip", "install", "--no-deps", wheel)
    (other / "torch.py").write_text("__version__ = '2.9.1'")
    (other / "script.py").write_text(
        "try: import lockstep\nexcept ImportError as e: open('said', 'w').write(str(e))"
    )
    train(other, other, "script.py")
    assert "but 2.9.1 is installed" in (other / "said").read_text()


def test_conda_package(tmp_path):
    channel = build(tmp_path, "conda") / "conda"
    (tmp_path / "environment.yaml").write_text(
        json.dumps(
            {
                "channels": [channel.as_uri(), "conda-forge"],
                "dependencies": ["lockstep", "pytorch=*=cpu*"],
            }
        )
    )
    create = 'source "$0"; "$(package_manager)" env create --yes --prefix "$1" --file "$2"'
    call(
        "bash",
        "-c",
        create,
        ROOT / "tools/toolchain.sh",
        tmp_path / "env",
        tmp_path / "environment.yaml",
    )
    check_every_kind_of_job(tmp_path / "env", tmp_path)


def test_pip_installs_from_git_beside_condas_pytorch(tmp_path):
    venv = tmp_path / "venv"
    call(sys.executable, "-m", "venv", "--system-site-packages", venv)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    call(
        venv / "bin/pip",
        "install",
        f"git+{ROOT.as_uri()}",
        env=env | {"CXX": "g++", "CMAKE_PREFIX_PATH": sys.prefix},
    )
    check_every_kind_of_job(venv, tmp_path)
