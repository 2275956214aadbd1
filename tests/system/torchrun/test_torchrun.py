"""Scripts that are written for torchrun, unchanged."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from harness.cli import lockstep, refusal
from harness.processes import kill
from harness.programs import (
    BUILD,
    ROOT,
    TIMEOUT,
    Program,
    environment,
    free_port,
    program_path,
    until,
)

TEXTBOOK = ROOT / "examples/textbook_ddp.py"
PLAIN = ROOT / "tests/programs/plain_script.py"
LOOPBACK = environment(GLOO_SOCKET_IFNAME="lo")
SHOW = """import json, os
json.dump(dict(os.environ), open(os.environ["OUT"] + "-" + os.environ["RANK"], "w"))"""


def torchrun(nodes, *arguments, env, python=sys.executable):
    flags = [f"--nnodes={nodes}", f"--master-port={free_port()}"]
    command = [python, "-m", "torch.distributed.run", *flags]
    agents = [
        subprocess.Popen([*command, f"--node-rank={n}", *map(str, arguments)], env=env)
        for n in range(nodes)
    ]
    assert [agent.wait(TIMEOUT) for agent in agents] == [0] * nodes


@pytest.mark.parametrize("nodes", [1, 2])
def test_textbook_script_writes_the_same_weights_as_under_torchrun(tmp_path, cluster, nodes):
    arguments = (f"--nproc_per_node={2 // nodes}", TEXTBOOK, 2)
    python = program_path("python")
    forking = environment(GLOO_SOCKET_IFNAME="lo", PYTHON_EXEC=python)
    torchrun(nodes, *arguments, tmp_path / "theirs.pt", env=forking, python=python)
    if nodes == 1:
        lockstep("run", *arguments, "ours.pt", cwd=tmp_path, env=LOOPBACK)
    else:
        for name in "ab":
            cluster.worker(name, env=forking)
        flags = ("--coordinator", cluster.address, "--nnodes=2")
        job = lockstep(
            "submit", *flags, *arguments, tmp_path / "ours.pt", cwd=TEXTBOOK.parent, env=forking
        ).stdout.strip()
        assert cluster.watch(job).wait() == 0
    ours, theirs = (torch.load(tmp_path / f"{name}.pt") for name in ("ours", "theirs"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_environment_is_torchruns(tmp_path, cluster):
    base = {name: value for name, value in environment().items() if name != "OMP_NUM_THREADS"}
    flags = ("--nproc-per-node", 2, "--max_restarts", 3, "--rdzv-id", "id", "--role", "tester")
    program = ("--no-python", sys.executable, "-c", SHOW)
    torchrun(2, *flags, *program, env=base | {"OUT": str(tmp_path / "theirs")})
    for name in "ab":
        cluster.worker(
            name,
            2,
            env=base | {"OUT": str(tmp_path / "ours")},
            prefix=["taskset", "-c", str(min(os.sched_getaffinity(0)))],
        )
    job = lockstep(
        "submit", "--coordinator", cluster.address, "--nnodes", 2, *flags, *program, cwd=tmp_path
    ).stdout.strip()
    assert cluster.watch(job).wait() == 0

    ports = set()
    for rank in range(4):
        ours, theirs = (
            json.loads((tmp_path / f"{name}-{rank}").read_text()) for name in ("ours", "theirs")
        )
        added = {name for name in theirs if name not in base} - {"OUT"}
        assert len(added) >= 19
        assert added - ours.keys() == set()
        assert {name for name in added if ours[name] != theirs[name]} == {
            "MASTER_PORT",
            "TORCHELASTIC_ERROR_FILE",
            "TORCHELASTIC_USE_AGENT_STORE",
        }
        ports.add(ours["MASTER_PORT"])
    assert len(ports) == 1


class Group:
    """plain_script.py as a job."""

    def __init__(self, folder, cluster, **workers):
        self.folder = folder
        keys = {"command": [sys.executable, str(PLAIN), "first"], "restart_args": ["--resume"]}
        (folder / "job.yaml").write_text(
            json.dumps(keys | {"working_dir": ".", "workers": workers})
        )
        self.watch = cluster.watch(cluster.submit(folder / "job.yaml"))

    def started(self, generation):
        """Its members, once each runs."""
        members = self.watch.event("generation", lambda e: e["generation"] == generation)["members"]
        for member in members:
            path = self.folder / f"start-{generation - 1}-rank-{member['rank']}.json"
            member |= json.loads(until(path.exists) and path.read_text())
        return members

    def finish(self):
        (self.folder / "finish").touch()
        assert self.watch.wait() == 0


def test_drained_and_lost_nodes_use_up_no_attempts(tmp_path, cluster):
    nodes = {name: cluster.worker(name) for name in "ab"}
    group = Group(tmp_path, cluster, min=2, max_restarts=0)
    ports = set()
    for generation in range(1, 11):
        members = group.started(generation)
        assert [m["arguments"] for m in members] == [["first", "--resume"][:generation]] * 2
        ports.add(members[0]["MASTER_PORT"])
        # Five drains and five deaths, of rank 0's node and of the other.
        node = nodes.pop(members[generation // 2 % 2]["node"])
        if generation % 2:
            node.signal(signal.SIGTERM)
        else:
            node.signal_all(signal.SIGKILL)
        node.wait()
        nodes[f"new{generation}"] = cluster.worker(f"new{generation}")
    group.started(11)
    group.finish()
    reasons = group.watch.events().values("generation", "reason")[1:]
    assert [reason.split()[-1] for reason in reasons] == ["drained", "lost"] * 5
    assert len(ports) > 1


def test_own_failures_count_against_max_restarts(tmp_path, cluster):
    cluster.worker("a", 2)
    cluster.worker("b")
    group = Group(tmp_path, cluster, min=3, max_restarts=1)
    kill(group.started(1)[1])
    group.started(2)
    cluster.restart_coordinator()
    (tmp_path / "fail-1-2").touch()
    assert group.watch.wait() == 1
    events = group.watch.events()
    assert events.values("warning", "message") == ["rank 1 on a was killed by SIGKILL"]
    assert (
        events.finished["error"] == "rank 2 on b failed: ValueError: as asked (2 attempts failed)"
    )


def test_group_keeps_its_size_unless_it_allows_others(tmp_path, cluster):
    cluster.worker("a", 3)
    group = Group(tmp_path, cluster, sizes=[2, 4])
    assert [member["WORLD_SIZE"] for member in group.started(1)] == ["2"] * 2
    extra = cluster.worker("b", 2)
    assert [(m["node"], m["LOCAL_WORLD_SIZE"]) for m in group.started(2)] == [("a", "3")] * 3 + [
        ("b", "1")
    ]
    extra.signal_all(signal.SIGSTOP)
    assert len(group.started(3)) == 2
    cluster.cli("scale", "job", "--min", 4)
    until(lambda: cluster.status("job")["waiting_for"].startswith("free slots: it needs 4;"))
    extra.signal_all(signal.SIGCONT)
    assert len(group.started(4)) == 4
    group.finish()


def submit_shell(cluster, folder, script, *flags):
    words = ("submit", "--coordinator", cluster.address, "--set=working_dir=.", *flags)
    return lockstep(*words, "--no-python", "sh", "-c", script, cwd=folder).stdout.strip()


def test_group_that_restarts_keeps_its_slots_from_a_younger_job(tmp_path, cluster):
    script = "test $TORCHELASTIC_RESTART_COUNT = 1 || { test $RANK = 1 && exit 1; sleep 1000; }"
    older = submit_shell(cluster, tmp_path, script, "--nproc=2", "--max-restarts=1")
    submit_shell(cluster, tmp_path, "exec sleep 1000")
    cluster.worker("a", 2)
    assert cluster.watch(older).wait() == 0


def test_clean_exit_on_a_node_that_is_going_down_is_no_success(tmp_path, cluster):
    worker = cluster.worker("a")
    job = submit_shell(cluster, tmp_path, "kill -TERM $PPID")
    worker.wait()
    warning = cluster.watch(job).event("warning")
    assert warning["message"] == "node a was drained, so the group starts again"


def test_node_that_lacks_the_program_does_not_end_a_running_group(tmp_path, cluster):
    cluster.worker("a")
    flags = ("--nnodes=1:2", "--set=recovery=restart")
    watch = cluster.watch(submit_shell(cluster, tmp_path, "exec sleep 1000", *flags))
    watch.event("generation")
    cluster.worker("b", env=environment(PATH=str(tmp_path)))
    again = watch.event("generation", lambda e: e["generation"] == 3)
    assert ("(on b)" in again["reason"], len(again["members"])) == (True, 1)


def test_exception_that_was_handled_is_not_the_cause(tmp_path):
    (tmp_path / "train.py").write_text("""if True:
        import logging, os, time
        if os.environ["RANK"] == "0":
            try:
                open("corrupt.jpg")
            except OSError:
                logging.exception("skipping a sample")
            open("logged", "w")
            time.sleep(1000)
        while not os.path.exists("logged"):
            time.sleep(0.01)
        raise ValueError("the bug")
        """)
    result = lockstep("run", "--nproc", 2, "train.py", cwd=tmp_path, check=False)
    assert result.stderr.endswith("rank 1 on local failed: ValueError: the bug\n")


def test_first_cause_is_shown_though_the_others_fail_sooner(tmp_path):
    (tmp_path / "train.py").write_text("""if True:
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        try:
            for step in range(9):
                if step == 3 and dist.get_rank() == 2:
                    raise KeyError("no such sample")
                dist.all_reduce(torch.ones(4))
        finally:
            dist.destroy_process_group()
        """)
    result = lockstep(
        "run", "--nproc-per-node", 3, "train.py", cwd=tmp_path, env=LOOPBACK, check=False
    )
    *_, code, exception, cause = result.stderr.splitlines()
    assert result.returncode == 1
    assert cause == "lockstep: rank 2 on local failed: KeyError: 'no such sample'"
    assert (code.strip(), exception) == (
        'raise KeyError("no such sample")',
        "KeyError: 'no such sample'",
    )


SLOW_SAVE = """if True:
    import signal, sys, time

    def save(number, _):
        time.sleep(float(sys.argv[1]))
        print("saved on", signal.Signals(number).name)
        sys.exit()

    signal.signal(signal.SIGTERM, save)
    signal.signal(signal.SIGINT, save)
    print("ready")
    time.sleep(1000)
    """


@pytest.mark.parametrize(
    ("number", "grace", "seconds"),
    [
        (signal.SIGTERM, 100, 3),
        (signal.SIGINT, 100, 0),
        (signal.SIGTERM, 0.1, 1000),
        pytest.param(signal.SIGTERM, 100, 45, marks=pytest.mark.slow),
    ],
)
def test_script_gets_the_signal_and_the_grace_that_the_user_set(tmp_path, number, grace, seconds):
    (tmp_path / "train.py").write_text(SLOW_SAVE)
    with Program(
        "lockstep", "run", "--shutdown-timeout", grace, tmp_path / "train.py", seconds
    ) as run:
        run.expect(lambda line: line.endswith("ready") or None)
        run.signal(number)
        assert run.wait() == 128 + number
    assert (f"[local rank 0] saved on {number.name}" in run.lines) == (seconds < grace)


def test_script_within_a_shell_gets_its_grace_too(tmp_path):
    (tmp_path / "train.py").write_text(SLOW_SAVE)
    shell = (
        "--no-python",
        "sh",
        "-c",
        '"$@"; true',
        "sh",
        sys.executable,
        tmp_path / "train.py",
        1,
    )
    with Program("lockstep", "run", *shell) as run:
        run.expect(lambda line: line.endswith("ready") or None)
        run.signal(signal.SIGTERM)
        run.wait()
    assert "[local rank 0] saved on SIGTERM" in run.lines


def test_progress_bar_shows_before_its_line_ends():
    bar = ("--no-python", "sh", "-c", r"printf '\r50%%'; exec sleep 1000")
    with Program("lockstep", "run", *bar) as run:
        assert run.expect(lambda line: line if "%" in line else None).endswith("50%")


def test_auto_fits_the_cpu_quota_and_explicit_settings_win(tmp_path):
    if (
        subprocess.run(["unshare", "--mount", "true"], check=False).returncode != 0
        or len(os.sched_getaffinity(0)) < 2
    ):
        pytest.skip("needs two cores, and the right to make a mount namespace")
    # In a namespace of its own, the cgroup files say that one core is paid for.
    quota = "mount -t tmpfs none /sys/fs/cgroup; cd /sys/fs/cgroup; mkdir cpu; "
    quota += "echo 100000 100000 | tee cpu.max >cpu/cpu.max"

    def sizes(count, **variables):
        env = {name: value for name, value in environment().items() if name != "OMP_NUM_THREADS"}
        launch = [BUILD / "bin/lockstep", "run", "--nproc-per-node", count, "--no-python"]
        command = [
            "unshare",
            "--mount",
            "sh",
            "-ec",
            f'({quota}); exec "$@"',
            "sh",
            *launch,
            "sh",
            "-c",
            "echo $WORLD_SIZE x $OMP_NUM_THREADS",
        ]
        output = subprocess.check_output(command, cwd=tmp_path, env=env | variables, text=True)
        return output.splitlines()[0].partition("] ")[2]

    assert sizes("auto") == sizes("cpu") == sizes("1") == "1 x 1"
    assert sizes("3", OMP_NUM_THREADS="5") == "3 x 5"


def test_module_and_flags_without_effect_carry_over(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/train.py").write_text(
        "import os, sys; print(__name__, os.environ['MASTER_PORT'], *sys.argv[1:])"
    )
    port = free_port()
    flags = "--standalone --nnodes 1 --node_rank=0 --rdzv_backend c10d "
    flags += f"--rdzv-endpoint localhost:0 --monitor_interval 1 --master_port {port}"
    result = lockstep("run", *flags.split(), "-m", "package.train", "--role", "x", cwd=tmp_path)
    assert f"[local rank 0] __main__ {port} --role x" in result.stdout


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("run --nnodes 3:2", "give N or MIN:MAX"),
        ("run --nproc-per-node xpu", "--nproc-per-node"),
        ("run --nproc-per-node gpu", "no GPU"),
        ("run --rdzv_id=", "--rdzv_id= has no value"),
        ("run --frobnicate", "--frobnicate"),
        ("submit --nproc-per-node auto", "needs a number"),
        ("submit --nnodes 2 --set workers.sizes=[3]", "workers.sizes allows no size"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(flags, complaint):
    assert complaint in refusal(*flags.split(), PLAIN)
