"""One `lockstep run` on each node, with no daemon."""

import contextlib
import json
import re
import shutil
import signal
import socket
import ssl
import subprocess
from pathlib import Path

import pytest
from harness import scripts
from harness.cli import refusal
from harness.network import HOSTS
from harness.processes import descendants, is_alive
from harness.programs import ROOT, Program, environment, free_port
from harness.snapshots import COUNTING, SnapshotJob, assert_same_bits, under_torchrun

SECRET = "correct-horse-battery-staple"
TEXTBOOK = ROOT / "examples/textbook_ddp.py"
# It says who it is, and waits for the file `finish` beside its folder.
WAIT = """
echo "start $TORCHELASTIC_RESTART_COUNT node $GROUP_RANK of $GROUP_WORLD_SIZE pid $$ $*"
until test -e ../finish; do sleep 0.05; done
"""


class Node(Program):
    def said(self, pattern):
        return self.expect(re.compile(pattern).search)

    def started(self, count):
        """Returns its place in the group, and the process id and the arguments of its script."""
        place, pid, arguments = self.said(rf"start {count} (node \d of \d) pid (\d+) (.*)").groups()
        return place, int(pid), arguments

    def lose(self):
        self.signal_all(signal.SIGKILL)
        self.wait()


class Launch(contextlib.ExitStack):
    """Starts nodes, each with a new folder for its work and its temporary files."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.port = free_port()
        self.count = 0

    def node(self, *arguments, launcher=("lockstep", "run"), prefix=(), **variables):
        self.count += 1
        own = self.folder / f"node-{self.count}"
        own.mkdir()
        usual = {"TMPDIR": str(own), "XDG_CONFIG_HOME": str(self.folder / "config")}
        node = Node(
            *launcher,
            *arguments,
            env=environment(**usual | variables),
            prefix=[*prefix, "env", "-C", str(own)],
            stderr=subprocess.STDOUT,
        )
        node.folder = own
        return self.enter_context(node)

    def ranked(self, rank, *arguments, nnodes=2, **options):
        flags = ("--nnodes", nnodes, "--node-rank", rank, "--master-port", self.port)
        return self.node(*flags, *arguments, **options)

    def finish(self, *nodes):
        (self.folder / "finish").touch()
        assert [node.wait() for node in nodes] == [0] * len(nodes)


@pytest.fixture
def launch(tmp_path):
    with Launch(tmp_path) as started:
        yield started


def shell(script):
    return ("--no-python", "sh", "-c", script, "sh")


TORCHRUN = ("python", "-m", "torch.distributed.run")


def test_each_node_runs_its_own_command_with_torchruns_ranks(launch):
    show = 'echo "seen $1 $OWN ${ONLY_FIRST:-} $(env | grep -E "RANK|WORLD|RUN_ID|ADDR=" | sort)"'
    show += " | grep -v ^PET_ | xargs; touch here"

    def seen(**options):
        # Node 2 comes first, and gets its flags as Kubeflow gives them.
        variables = {"PET_NNODES": "3", "PET_NODE_RANK": "2", "PET_MASTER_ADDR": "127.0.0.1"}
        variables |= {"PET_MASTER_PORT": str(launch.port), "PET_NPROC_PER_NODE": "2"}
        nodes = [launch.node(*shell(show), "c", OWN="z", **variables, **options)]
        nodes += [launch.ranked(1, *shell(show), "b", nnodes=3, OWN="y", **options)]
        nodes += [launch.ranked(0, *shell(show), "a", nnodes=3, OWN="x", ONLY_FIRST="1", **options)]
        assert [node.wait() for node in nodes] == [0, 0, 0]
        assert all((node.folder / "here").exists() for node in nodes)
        return [sorted(re.findall("seen .*", "\n".join(node.lines))) for node in nodes]

    ours = seen()
    assert ours == seen(launcher=TORCHRUN)
    assert [len(lines) for lines in ours] == [2, 1, 1]
    assert "GROUP_RANK=2" in ours[0][0]


def test_job_file_of_one_node_reaches_no_other(launch):
    command = ["sh", "-c", 'echo "$0 [$WORD] $LOCKSTEP_CHECKPOINT_DIR $PWD"']
    nodes = []
    for rank, keys in enumerate([{"env": {"WORD": "private"}}, {}]):
        folder = launch.folder / f"code-{rank}"
        folder.mkdir()
        (folder / "job.yaml").write_text(json.dumps({"command": [*command, str(rank)]} | keys))
        nodes.append(launch.ranked(rank, folder / "job.yaml"))
    launch.finish(*nodes)
    own = launch.folder / "code-1"
    assert nodes[1].said(r"rank 1\] (.*)")[1] == f"1 [] {own}/checkpoints/job {own}"


def test_all_nodes_exit_with_the_jobs_status_and_the_next_launch_takes_the_same_port(launch):
    # Node 1 begins its second launch while the first one's coordinator may still be there.
    twice = ("sh", "-c", '"$@" false; echo "first $?"; "$@" echo second', "sh")
    nodes = [launch.ranked(rank, "--no-python", prefix=twice) for rank in (0, 1)]
    launch.finish(*nodes)
    for rank, node in enumerate(nodes):
        assert node.said(r"first (\d)")[1] == "1"
        node.said(r"lockstep: rank \d on .* exited with status 1")
        node.said(rf"rank {rank}\] second")


def test_job_goes_on_when_a_lost_node_is_started_again(launch):
    arguments = ("--set", "restart_args=[--resume]", "--set", "recovery=restart", *shell(WAIT))
    nodes = [launch.ranked(rank, *arguments) for rank in (0, 1)]
    assert [node.started(0)[::2] for node in nodes] == [("node 0 of 2", ""), ("node 1 of 2", "")]
    faults = [(0, signal.SIGKILL), (1, signal.SIGTERM), (0, signal.SIGTERM), (1, signal.SIGKILL)]
    for count, (rank, number) in enumerate(faults, 1):
        survivor = nodes[1 - rank]
        old_script = survivor.started(count - 1)[1]
        worker = descendants(survivor.process.pid)[0]
        if number == signal.SIGKILL:
            nodes[rank].lose()
        else:
            nodes[rank].signal(number)
            assert nodes[rank].wait() == 128 + number
        shutil.rmtree(nodes[rank].folder)
        nodes[rank] = launch.ranked(rank, *arguments)
        assert nodes[rank].started(count)[::2] == (f"node {rank} of 2", "--resume")
        assert (is_alive(old_script), is_alive(worker)) == (False, True)
        assert survivor.started(count)[::2] == (f"node {1 - rank} of 2", "--resume")
    launch.finish(*nodes)


def test_interrupt_on_any_node_stops_the_job(launch):
    nodes = [launch.ranked(rank, *shell("trap 'echo saved; exit' INT;" + WAIT)) for rank in (0, 1)]
    for node in nodes:
        node.started(0)
    nodes[1].signal(signal.SIGINT)
    assert [node.wait() for node in nodes] == [1, 128 + signal.SIGINT]
    nodes[0].said(r"rank 0\] saved")


def test_nodes_without_ranks_come_and_go(launch):
    flags = ("--nnodes", "1:2", "--rdzv-backend", "c10d", "--rdzv-id", 7)
    flags += ("--rdzv-endpoint", f"localhost:{launch.port}", "--set", "recovery=restart")
    first = launch.node(*flags, "--rdzv-conf", "last_call_timeout=0", *shell(WAIT))
    assert first.started(0)[0] == "node 0 of 1"
    second = launch.node(*flags, *shell(WAIT))
    assert (first.started(1)[0], second.started(1)[0]) == ("node 0 of 2", "node 1 of 2")
    first.lose()
    third = launch.node(*flags, *shell(WAIT))
    assert (third.started(2)[0], second.started(2)[0]) == ("node 0 of 2", "node 1 of 2")
    launch.finish(second, third)


def test_node_that_does_not_fit_is_refused_and_the_others_go_on(launch):
    nodes = [launch.ranked(rank, *shell(WAIT)) for rank in (0, 1)]
    nodes[1].started(0)
    misfits = {
        "--node-rank is 1, which .*#1 has already": launch.ranked(1, *shell(WAIT)),
        "hosts a launch at port": launch.ranked(0, *shell(WAIT)),
        "--nnodes is 3 on this node, but 2": launch.ranked(2, *shell(WAIT), nnodes=3),
        "--rdzv-id is x on this node, but none": launch.ranked(1, "--rdzv-id=x", *shell(WAIT)),
        "the job began with 1 on node 1": launch.ranked(1, "--nproc=2", *shell(WAIT)),
        "does not know this node's secret": launch.ranked(1, *shell(WAIT), LOCKSTEP_TOKEN=SECRET),
        "--insecure on all nodes or on none": launch.ranked(1, "--insecure", *shell(WAIT)),
    }
    for complaint, node in misfits.items():
        assert node.wait() in (1, 4)
        (line,) = node.lines
        assert re.search(complaint, line)
    context = ssl.create_default_context()
    with (
        socket.create_connection(("127.0.0.1", launch.port)) as connection,
        pytest.raises(ssl.SSLCertVerificationError),
    ):
        context.wrap_socket(connection, server_hostname="localhost")
    launch.finish(*nodes)
    assert not any("start 1" in line for line in nodes[0].lines)


@pytest.mark.parametrize(
    ("rank", "missing"),
    [(0, "of the 2 nodes .only this machine can reach"), (1, "node 0 at 127.0.0.1")],
)
def test_node_gives_up_waiting(launch, rank, missing):
    node = launch.ranked(rank, "--rdzv-conf", "timeout=0.2", "--no-python", "true")
    assert node.wait() != 0
    assert re.search(f"gave up waiting for .*{missing}", node.lines[-1])


def test_keep_alive_settings_are_the_coordinators_heartbeat_timeout(launch):
    host = launch.ranked(0, "--rdzv-conf", "keep_alive_interval=7", *shell(WAIT))
    host.said("waiting for 1 of the 2 nodes")
    commands = (Path(f"/proc/{pid}/cmdline").read_text() for pid in descendants(host.process.pid))
    assert any("--heartbeat-timeout=21\0" in command for command in commands)


@pytest.mark.real_processes
def test_job_with_snapshots_keeps_its_series_and_its_size(launch):
    (hold := launch.folder / "hold").touch()

    def start(port, conf):
        flags = ("--nnodes=1:2", "--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{port}")
        flags += ("--rdzv-conf", conf, "--set", f"checkpoint.dir={launch.folder / 'out'}")
        command = ("--snapshots", "--json", COUNTING, "ours.pt")
        return launch.node(*flags, *command, **SnapshotJob.pacing(hold))

    host = start(launch.port, "is_host=1,join_timeout=5,last_call_timeout=600")
    guest = start(launch.port, "is_host=0")
    host.said('"event":"snapshot"')
    rival = start(free_port(), "is_host=1")
    assert (rival.wait(), "another run of the same command" in rival.lines[-1]) == (1, True)
    guest.lose()
    assert host.wait() != 0
    assert "gave up waiting for as many nodes as the job began with" in host.lines[-1]


@pytest.mark.slow
@pytest.mark.real_processes
def test_sigterm_to_every_process_of_every_node_keeps_the_newest_snapshot(launch):
    (hold := launch.folder / "hold").touch()
    often = {"LOCKSTEP_SNAPSHOT_INTERVAL": "0"} | SnapshotJob.pacing(hold)
    words = ("--snapshots", "--json", "--set", f"checkpoint.dir={launch.folder / 'out'}")
    words += (COUNTING, launch.folder / "ours.pt")
    nodes = [launch.ranked(rank, *words, **often) for rank in (0, 1)]
    newest = int(nodes[0].said(r'"event":"snapshot".*"step":([2-9]\d)')[1])
    for node in nodes:
        node.signal_all(signal.SIGTERM)
    assert [node.wait() for node in nodes] == [128 + signal.SIGTERM] * 2

    nodes = [launch.ranked(rank, *words) for rank in (0, 1)]
    launch.finish(*nodes)
    assert json.loads(nodes[0].said('.*"event":"resumed".*')[0])["step"] >= newest
    under_torchrun(2, COUNTING, "theirs.pt", cwd=launch.folder)
    assert_same_bits(launch.folder / "ours.pt", launch.folder / "theirs.pt")


@pytest.mark.slow
@pytest.mark.real_processes
def test_script_is_rehearsed_on_several_nodes(launch):
    rehearse = ("lockstep", "rehearse")
    nodes = [launch.ranked(rank, COUNTING, "ours.pt", launcher=rehearse) for rank in (0, 1)]
    launch.finish(*nodes)
    for node in nodes:
        node.said("The script resumes")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--node-rank 1", "must be less than --nnodes"),
        ("--nnodes 2 --standalone", "--standalone is for one node"),
        ("--nnodes 2 --master-port 0", "the same free port"),
        ("--nnodes 2 --rdzv-backend etcd", "give c10d"),
        ("--nnodes 2 --rdzv-endpoint host:port", "--rdzv-endpoint: 'host:port' is not"),
        ("--nnodes 2 --rdzv-conf timeout", "KEY=VALUE"),
        ("--nnodes 2 --rdzv-conf timeout=long", "give seconds"),
        ("--nnodes 2 --rdzv-conf keep_alive_interval=0", "from 1 up"),
    ],
)
def test_flags_that_describe_no_launch_are_refused(flags, complaint):
    assert complaint in refusal("run", *flags.split(), "--no-python", "true")


def test_beyond_loopback_the_nodes_need_a_good_secret_or_insecure(launch, network):
    def start(rank, *flags, **variables):
        arguments = ("--master-addr", HOSTS["a"], *flags, "--no-python", "true")
        return launch.ranked(rank, *arguments, prefix=network.inside("ab"[rank]), **variables)

    def complaint(**variables):
        node = start(0, **variables)
        assert node.wait() == 1
        return node.lines[0]

    advice = complaint()
    assert re.search("LOCKSTEP_TOKEN.*--insecure", advice)
    assert "at least 16 characters" in complaint(LOCKSTEP_TOKEN="short")
    host = start(0, "--insecure")
    stranger = start(1, LOCKSTEP_TOKEN=SECRET)
    assert (stranger.wait(), "--insecure on all" in stranger.lines[-1]) == (4, True)
    launch.finish(host, start(1, "--insecure"))

    subprocess.run(re.search(r"run '(\(.*\))'", advice)[1], shell=True, check=True)
    # Node 0 need not know itself by the address that the others use.
    launch.finish(start(0, "--master-addr", "0.0.0.0"), start(1))
    (launch.folder / "config/lockstep/launch.token").chmod(0o640)
    assert "other users have access" in complaint()


@pytest.mark.slow
def test_script_goes_on_from_the_other_hosts_memory_when_node_0_comes_back_bare(launch, network):
    theirs, hold, out = (launch.folder / name for name in ("theirs.pt", "hold", "out"))
    under_torchrun(2, TEXTBOOK, 2, theirs)
    hold.touch()
    variables = {
        "LOCKSTEP_TOKEN": SECRET,
        "GLOO_SOCKET_IFNAME": "wire",
        "LOCKSTEP_SNAPSHOT_INTERVAL": "0",
    } | SnapshotJob.pacing(hold)

    def start(rank):
        flags = ("--master-addr", HOSTS["a"], "--snapshots", "--fresh", "--json")
        flags += ("--set", f"checkpoint.dir={out / str(rank)}")
        command = (TEXTBOOK, 2, launch.folder / "ours.pt")
        return launch.ranked(rank, *flags, *command, prefix=network.inside("ab"[rank]), **variables)

    nodes = [start(0), start(1)]
    kept = int(nodes[1].said(r'"event":"snapshot".*"step":(\d\d+).*#0","[^"]*#1"')[1])
    nodes[0].lose()
    shutil.rmtree(out / "0", ignore_errors=True)
    nodes[0] = start(0)
    resumed = json.loads(nodes[0].said('.*"event":"resumed".*')[0])
    hold.unlink()
    launch.finish(*nodes)
    assert (resumed["step"] >= kept, resumed["path"]) == (True, "")
    assert_same_bits(launch.folder / "ours.pt", theirs)


RUN = """
    run = start(reproducible=True)
    for epoch in run.epochs(3):
        for step in epoch.steps(loss):
            optimizer.step()
        if epoch.number == 0:
            run.save()
        else:
            wait_for("finish")
    """


def test_run_goes_on_from_its_checkpoint_when_node_0_is_started_again(launch):
    job = scripts.write_job(launch.folder, RUN)
    nodes = [launch.ranked(rank, "--fresh", job) for rank in (0, 1)]
    for node in nodes:
        node.said("saved step 4")
    nodes[0].lose()
    nodes[0] = launch.ranked(0, "--fresh", job)
    launch.finish(*nodes)
    for node in nodes:
        node.said("the launch has a new host")
        node.said("2 trainers on 2 nodes from step 5")
