import pytest
from programs import Cluster

pytest.register_assert_rewrite("chaos", "harness", "probe")


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path / "state") as started:
        yield started


@pytest.fixture
def impatient_cluster(tmp_path):
    with Cluster(tmp_path / "state", "--heartbeat-timeout", 1) as started:
        yield started
