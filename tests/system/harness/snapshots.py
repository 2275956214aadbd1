"""Runs an unchanged script with snapshots and faults, and under torchrun for the reference."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import torch

from .processes import descendants, kill
from .programs import ROOT, TIMEOUT, Cluster, environment, free_port

SCRIPTS = ROOT / "tests/programs/scripts"
COUNTING = ROOT / "tests/programs/counting_script.py"


def script_environment(**additions):
    env = environment(GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1", **additions)
    env.pop("LOCKSTEP_WARM_START", None)
    return env


def under_torchrun(ranks, *command, cwd=None):
    flags = [f"--nproc-per-node={ranks}", f"--master-port={free_port()}"]
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *flags, *map(str, command)],
        env=script_environment(),
        cwd=cwd,
        stdout=subprocess.DEVNULL,
        timeout=TIMEOUT,
        check=True,
    )


def assert_same_bits(ours, theirs):
    torch.testing.assert_close(torch.load(ours), torch.load(theirs), rtol=0, atol=0)


class SnapshotJob:
    """A script on nodes of one slot each, which is held back until finish()."""

    def __init__(self, cluster: Cluster, folder: Path, ranks, *command, env=None, **keys):
        self.cluster, self.folder, self.ranks = cluster, folder, ranks
        self.hold = folder / "hold"
        self.hold.touch()
        self.env = script_environment(LOCKSTEP_SNAPSHOT_INTERVAL="0", **self.pacing(self.hold))
        self.env |= env or {}
        self.nodes = {}
        self._made = 0
        job = {
            "command": [sys.executable, *map(str, command)],
            "working_dir": ".",
            "snapshots": True,
            "workers": {"min": ranks},
            "checkpoint": {"dir": "out"},
        }
        self.file = folder / "job.yaml"
        self.file.write_text(json.dumps(job | keys))

    @staticmethod
    def pacing(hold):
        path = f"{os.environ['PYTHONPATH']}:{ROOT / 'tests/programs/pacing'}"
        return {"HOLD": str(hold), "PYTHONPATH": path}

    def add_node(self, slots=1, prefix=()):
        self._made += 1
        name = f"node{self._made:03}"
        self.nodes[name] = self.cluster.worker(name, slots, env=self.env, prefix=prefix)
        return name

    def submit(self, *flags):
        self.id = self.cluster.submit(self.file, *flags)
        self.watch = self.cluster.watch(self.id)
        self.last = None

    def next(self, kind, where=lambda _: True):
        """Waits for an event after the one that was last waited for."""
        self.last = self.watch.event(kind, where, after=self.last)
        return self.last

    def snapshot(self, step=0):
        return self.next("snapshot", lambda e: e["step"] >= step and "path" not in e)

    def members(self):
        return self.watch.events().of("generation")[-1]["members"]

    def kill_rank(self, rank):
        """Does nothing if the process is gone already."""
        member = self.members()[rank]
        node = self.nodes.get(member["node"])
        if node and member["pid"] in descendants(node.process.pid):
            with contextlib.suppress(ProcessLookupError):
                kill(member)

    def kill_nodes(self, names):
        gone = [self.nodes.pop(name) for name in list(names)]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for node in gone:
                node.signal_all(number)
        for node in gone:
            node.wait()

    def finish(self):
        self.hold.unlink()
        status = self.watch.wait()
        self.events = self.watch.events()
        return status
