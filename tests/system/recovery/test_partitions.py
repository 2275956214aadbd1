"""Nodes that are cut off from each other."""

import contextlib
import re

import pytest
from harness import chaos
from harness.network import HOSTS
from harness.programs import Cluster

SAMPLES = 3000


@pytest.fixture
def running(tmp_path, network):
    """A job on three nodes. Their host name resolves to no address that the others could use."""
    flags = ("--insecure", "--heartbeat-timeout", 1)
    with Cluster(
        tmp_path / "state", *flags, host=HOSTS["hub"], prefix=network.inside("hub")
    ) as cluster:
        for node in "abc":
            cluster.worker(node, prefix=network.inside(node))
        workers = {"min": 1, "max": 3, "hang_timeout": 2}
        job = chaos.write_job(tmp_path, SAMPLES, workers, epochs=10**6, forward_microseconds=5000)
        watch = cluster.watch(cluster.submit(job))
        await_size(watch, 3)
        yield cluster, watch


def await_size(watch, size):
    step = chaos.next_step(watch, lambda e: e["world_size"] == size)
    members = watch.event("generation", lambda e: e["generation"] == step["generation"])["members"]
    return {member["node"]: member["pid"] for member in members}


def test_partitions_change_nothing_in_the_result(tmp_path, network, running):
    cluster, watch = running
    everyone = await_size(watch, 3)
    # Rank 0 from all; then one that still reaches its peers; then two that still reach each other.
    for cuts, left in [
        ({"a": ["hub", "b", "c"]}, "bc"),
        ({"c": ["hub"]}, "ab"),
        ({"a": ["hub", "c"], "b": ["hub", "c"]}, "c"),
    ]:
        with contextlib.ExitStack() as partition:
            for host, peers in cuts.items():
                partition.enter_context(network.cut(host, *peers))
            assert sorted(await_size(watch, len(left))) == list(left)
        assert await_size(watch, 3) == everyone
    chaos.stop_and_compare(cluster, watch, tmp_path, SAMPLES)


def test_two_that_cannot_reach_each_other_are_named_and_one_is_removed(tmp_path, network, running):
    cluster, watch = running
    with network.cut("a", "b"):
        left = await_size(watch, 2)
    pattern = r"rank \d on (\w) and rank \d on (\w) reach the coordinator but not each other"
    removed, peer = re.match(pattern, watch.event("warning")["message"]).groups()
    assert {removed, peer} == {"a", "b"}
    assert left.keys() == {peer, "c"}
    chaos.stop_and_compare(cluster, watch, tmp_path, SAMPLES)
