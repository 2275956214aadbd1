"""A script for torchrun never runs beside the group that replaces it."""

import contextlib
import signal
from pathlib import Path

import pytest
from harness.jobs import command_job
from harness.network import HOSTS, Network
from harness.processes import descendants, is_alive
from harness.programs import Cluster, until
from harness.services import Relay

# The writer is a shell's grandchild in a session of its own, as under a launcher within the job.
WRITER = "echo $$ >pid; while ! test -e finish; do echo $0 >>out; sleep 0.01; done"
COMMAND = ("sh", "-c", f"setsid sh -c '{WRITER}' $TORCHELASTIC_RESTART_COUNT & wait")


class Writer:
    """A job of one process, which keeps appending the number of its start to one file."""

    def __init__(self, folder: Path, cluster: Cluster) -> None:
        self.folder = folder
        job = command_job(folder, *COMMAND, working_dir=".", recovery="restart")
        self.cluster, self.job = cluster, cluster.submit(job)
        until((folder / "out").exists)
        self.first_pid = int((folder / "pid").read_text())

    def starts(self) -> list[str]:
        return (self.folder / "out").read_text().split()

    def await_lines(self, start: str, count: int) -> None:
        goal = self.starts().count(start) + count
        until(lambda: self.starts().count(start) >= goal)

    def first_is_paused(self) -> bool:
        def is_in(state: str, pid: int) -> bool:
            with contextlib.suppress(OSError):
                return f"({state})" in Path(f"/proc/{pid}/status").read_text()
            return False

        # A shell whose child is stopped within vfork() waits for it, and never shows as stopped.
        return is_in("stopped", self.first_pid) or (
            is_in("disk sleep", self.first_pid)
            and any(is_in("stopped", child) for child in descendants(self.first_pid))
        )

    def finish(self) -> list[str]:
        (self.folder / "finish").touch()
        self.cluster.cli("wait", self.job)
        return self.starts()


@pytest.mark.parametrize("fault", ["worker frozen", "worker killed", "link cut", "proxy gone"])
def test_old_group_has_stopped_before_the_new_one_starts(
    tmp_path: Path, impatient_cluster: Cluster, fault: str
) -> None:
    cluster = impatient_cluster
    relay = Relay(int(cluster.address.rpartition(":")[2]))
    token = (tmp_path / "state/tokens").read_text().split()[1]
    arguments = ("--coordinator", relay.address, "--slots", 1)
    old = cluster.start("lockstep-worker", *arguments, env=cluster.env | {"LOCKSTEP_TOKEN": token})
    try:
        with relay:
            writer = Writer(tmp_path, cluster)
            cluster.worker("spare")
            if fault.startswith("worker"):
                old.signal(signal.SIGSTOP if fault == "worker frozen" else signal.SIGKILL)
            else:
                relay.passes = lambda *_: False
            if fault != "proxy gone":
                writer.await_lines("1", 20)
                relay.passes = lambda *_: True
                old.signal(signal.SIGCONT)
                assert writer.starts() == sorted(writer.starts())
                until(lambda: not is_alive(writer.first_pid))
        writer.await_lines("1", 20)
        starts = writer.finish()
        assert starts == sorted(starts)
    finally:
        (tmp_path / "finish").touch()


def test_group_on_a_partitioned_node_stops_itself(tmp_path: Path, network: Network) -> None:
    flags = ("--insecure", "--heartbeat-timeout", 1)
    hub = network.inside("hub")
    with Cluster(tmp_path / "state", *flags, host=HOSTS["hub"], prefix=hub) as cluster:
        cluster.worker("a", prefix=network.inside("a"))
        try:
            writer = Writer(tmp_path, cluster)
            cluster.worker("b", prefix=network.inside("b"))
            with network.cut("a", "hub"):
                writer.await_lines("1", 20)
                assert writer.starts() == sorted(writer.starts())
            until(lambda: not is_alive(writer.first_pid))
            starts = writer.finish()
            assert starts == sorted(starts)
        finally:
            (tmp_path / "finish").touch()


def test_group_runs_through_the_coordinators_death_and_pauses_through_its_freeze(
    tmp_path: Path, impatient_cluster: Cluster
) -> None:
    cluster = impatient_cluster
    cluster.worker("a")
    writer = Writer(tmp_path, cluster)
    cluster.coordinator.signal(signal.SIGKILL)
    cluster.coordinator.wait()
    writer.await_lines("0", 150)  # That takes longer than a lease lasts.
    cluster.start_coordinator()
    until(lambda: cluster.status()["nodes"][0]["slots"] == 1)

    cluster.coordinator.signal(signal.SIGSTOP)
    until(writer.first_is_paused)
    cluster.coordinator.signal(signal.SIGCONT)
    writer.await_lines("0", 5)
    assert set(writer.finish()) == {"0"}
    assert "paused" in cluster.cli("logs", "command")
