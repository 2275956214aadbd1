import subprocess

import pytest
from forks import Forks
from network import Network
from programs import BUILD, NCCL_STAND_IN, ROOT, Cluster

pytest.register_assert_rewrite("chaos", "differential.checks", "harness", "probe")


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path / "state") as started:
        yield started


@pytest.fixture
def impatient_cluster(tmp_path):
    with Cluster(tmp_path / "state", "--heartbeat-timeout", 1) as started:
        yield started


@pytest.fixture(scope="module")
def forks():
    with Forks() as server:
        yield server


@pytest.fixture(scope="module")
def backends(forks):
    with Forks(NCCL_STAND_IN) as nccl:
        yield {"shared_memory": forks, "nccl": nccl}


@pytest.fixture(scope="module")
def python_probe():
    with Forks(BUILD / "lib/libprobe_faults.so") as server:
        yield server.command(ROOT / "tests/programs/probe_trainer.py")


@pytest.fixture(params=["c++", "python"])
def either_probe(request):
    """Starts the probe in each language."""
    if request.param == "python":
        return request.getfixturevalue("python_probe")
    return [f"{BUILD}/tests/probe-trainer"]


@pytest.fixture
def network():
    with Network() as built:
        try:
            built.build()
        except (OSError, subprocess.CalledProcessError):
            if built.usable:
                raise
            pytest.skip("needs iproute2 and the right to make network namespaces")
        yield built
