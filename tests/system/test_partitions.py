"""Nodes in network namespaces of their own, on a bridge that leads nowhere else."""

import contextlib
import os
import re
import subprocess

import chaos
import pytest
from programs import Cluster

HOSTS = {"hub": "10.77.0.1", "a": "10.77.0.2", "b": "10.77.0.3", "c": "10.77.0.4"}
SAMPLES = 3000


class Network(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.usable = False
        self.namespaces = {host: f"lockstep-test-{os.getpid()}-{host}" for host in HOSTS}

    def ip(self, host, command):
        subprocess.run(["ip", "-n", self.namespaces[host], *command.split()], check=True)

    def inside(self, host):
        return ["ip", "netns", "exec", self.namespaces[host]]

    def build(self):
        for host, namespace in self.namespaces.items():
            subprocess.run(["ip", "netns", "add", namespace], check=True, capture_output=True)
            self.callback(subprocess.run, ["ip", "netns", "delete", namespace], check=True)
            self.usable = True
            self.ip(host, "link set lo up")
            if host == "hub":
                self.ip(host, "link add wire type bridge")
            else:
                self.ip("hub", f"link add to-{host} type veth peer name wire netns {namespace}")
                self.ip("hub", f"link set to-{host} master wire up")
            self.ip(host, f"address add {HOSTS[host]}/24 dev wire")
            self.ip(host, "link set wire up")

    @contextlib.contextmanager
    def cut(self, host, *peers):
        """Packets between them vanish, as they go to a hardware address that nobody has."""
        ends = [end for peer in peers for end in ((host, peer), (peer, host))]
        for here, there in ends:
            self.ip(here, f"neighbour replace {HOSTS[there]} lladdr 02:00:00:00:00:99 dev wire")
        yield
        for here, there in ends:
            self.ip(here, f"neighbour delete {HOSTS[there]} dev wire")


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
