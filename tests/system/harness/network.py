"""Hosts in network namespaces of their own, on a bridge that leads nowhere else."""

import contextlib
import os
import subprocess

HOSTS = {name: f"10.77.0.{number}" for number, name in enumerate(["hub", *"abcdefg"], 1)}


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
