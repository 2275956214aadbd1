"""Several jobs on one coordinator, and the commands that steer them."""

import json
import os
import pty
import re
import resource
import subprocess

from harness import chaos
from harness.cli import lockstep, refusal
from harness.jobs import command_job, write_job
from harness.programs import BUILD, environment, until
from harness.services import Relay, call, tokens

SAMPLES = 3000


def ask(cluster, *arguments):
    return json.loads(cluster.cli(*arguments, "--json"))


def test_shrinking_suspending_and_pausing_change_nothing_in_the_result(tmp_path, cluster):
    cluster.worker("a", 2)
    job = chaos.write_job(
        tmp_path, SAMPLES, {"min": 1, "max": 2}, 0, epochs=10**6, forward_microseconds=2000
    )
    watch = cluster.watch(cluster.submit(job))
    chaos.next_step(watch, lambda e: e["world_size"] == 2)

    def urgent(name, slots):
        keys = {"name": name, "priority": 1, "recovery": "restart", "workers": {"min": slots}}
        cluster.submit(command_job(tmp_path, "sleep", "1000", **keys))
        cluster.cli("wait", name, "--for", "running")

    urgent("one", 1)
    chaos.next_step(watch, lambda e: e["world_size"] == 1)
    assert watch.events().of("checkpoint") == []
    urgent("other", 1)
    assert re.search(r"job +waiting .* other jobs are using them", cluster.cli("list"))
    for name in ("one", "other"):
        assert ask(cluster, "cancel", name, "--now")["state"] == "cancelled"
    watch.event("step", after=watch.event("resumed"))

    cluster.cli("pause", "job")
    assert ask(cluster, "wait", "job", "--for", "paused")["trainers"] == []
    assert [node["used_slots"] for node in ask(cluster, "nodes")["nodes"]] == [0]
    cluster.cli("resume", "job")
    watch.event("step", after=watch.event("scheduling", lambda e: e["action"] == "resumed"))
    events = chaos.stop_and_compare(cluster, watch, tmp_path, SAMPLES)
    assert events.values("scheduling", "action") == ["shrunk", "suspended", "paused", "resumed"]
    assert events.of("rollback") == []
    assert set(events.values("recovery", "steps_redone")) == {0}


def test_job_gets_its_labels_device_and_environment(tmp_path, cluster):
    cluster.worker("a", 1, "--label", "zone=x", env=environment(WORD="the worker's"))
    cluster.worker("b", 1, "--label", "zone=y", "--label", "disk=ssd", env=environment(WORD="no"))
    keys = {"labels": {"zone": "y"}, "env": {"WORD": "$(a) 'b'"}, "device": "cpu"}
    job_file = command_job(tmp_path, "printenv", "WORD", **keys)
    assert cluster.cli("logs", cluster.submit(job_file), "-f") == "[b rank 0] $(a) 'b'\n"
    assert re.search(r"b +ready +cpu +0/1 +disk=ssd,zone=y", cluster.cli("nodes"))
    job = cluster.submit(job_file, "--set", "device=cuda")
    assert "no ready node suits it" in cluster.status(job)["waiting_for"]


def test_wait_tells_success_failure_and_a_timeout_apart(tmp_path, cluster):
    def wait(*flags):
        return lockstep("wait", "command", *flags, "--coordinator", cluster.address, check=False)

    cluster.submit(command_job(tmp_path, "true"))
    assert wait("--timeout", 0.1).returncode == 124
    cluster.worker("a")
    assert wait().returncode == 0
    cluster.submit(command_job(tmp_path, "sh", "-c", r"printf 'red\033[31m' >&2; exit 3"))
    failed = wait()
    assert failed.returncode == 1
    assert "exited with status 3: red" in failed.stderr
    assert "\x1b" not in failed.stderr + cluster.cli("status", "command") + cluster.cli(
        "events", "command"
    )


def test_submit_whose_answer_is_lost_makes_one_job(tmp_path, cluster):
    job_file = command_job(tmp_path, "true", recovery="restart", working_dir=".")
    env = environment(LOCKSTEP_TOKEN=tokens(tmp_path / "state/tokens")["operator"])
    lost = []

    def passes(data, is_answer):
        # An answer of 14 bytes whose first field has 12: a job's id.
        if is_answer and not lost and b"\x00\x0e\x0a\x0c" in data:
            lost.append(data)
            return False
        return True

    with Relay(int(cluster.address.split(":")[1])) as relay:
        relay.passes = passes
        job = lockstep("submit", job_file, "--coordinator", relay.address, env=env).stdout.strip()
    assert job.encode() in lost[0]
    assert [listed["id"] for listed in ask(cluster, "list")["jobs"]] == [job]

    first = ask(cluster, "submit", job_file, "--request-id", "nightly")
    cluster.restart_coordinator()
    assert ask(cluster, "submit", job_file, "--request-id", "nightly") == first
    assert len(ask(cluster, "list")["jobs"]) == 2


def test_full_disk_refuses_new_work_and_loses_nothing(tmp_path, cluster):
    cluster.worker("a", 1)
    job = chaos.write_job(tmp_path, SAMPLES, {"max": 1}, epochs=10**6, forward_microseconds=2000)
    watch = cluster.watch(cluster.submit(job))
    watch.event("step")
    queued = command_job(tmp_path, "true", recovery="restart", device="cuda", working_dir=".")
    acknowledged = [cluster.submit(queued)]

    def limit_files(size):
        limits = (size, resource.RLIM_INFINITY)
        resource.prlimit(cluster.coordinator.process.pid, resource.RLIMIT_FSIZE, limits)

    # The limit is reached in the middle of some transaction.
    limit_files((tmp_path / "state/lockstep.db-wal").stat().st_size + 100_000)
    submit = ("submit", queued, "--coordinator", cluster.address)
    while (result := lockstep(*submit, check=False)).returncode == 0:
        acknowledged.append(result.stdout.strip())
    assert "disk is full" in result.stderr
    assert "disk is full" in refusal("cancel", "job", "--coordinator", cluster.address)
    assert "disk is full" in cluster.status()["warning"]

    limit_files(resource.RLIM_INFINITY)
    until(lambda: "warning" not in cluster.status())
    acknowledged.append(cluster.submit(queued))
    cluster.restart_coordinator()
    assert [listed["id"] for listed in cluster.status()["jobs"][1:]] == acknowledged
    chaos.next_step(watch)
    assert len(chaos.stop_and_compare(cluster, watch, tmp_path, SAMPLES).of("generation")) == 1


def test_watch_draws_a_curve_and_the_ranks_on_a_terminal_and_plain_lines_in_a_pipe(
    tmp_path, cluster
):
    cluster.worker("a", 2)
    job = cluster.submit(write_job(tmp_path, epochs=10**6))
    screen, terminal = pty.openpty()
    command = [BUILD / "bin/lockstep", "watch", job, "--coordinator", cluster.address]
    with subprocess.Popen(command, stdout=terminal, env=environment(TERM="xterm")) as watch:
        os.close(terminal)
        shown = b""
        while not re.search(
            "loss +[ ▁-█]+\r\n.*ranks 0-1 on a\r\n[█░]* ?step .* left",
            shown[-4000:].decode(errors="replace"),
            re.S,
        ):
            shown += os.read(screen, 1 << 16)
        watch.terminate()
    os.close(screen)
    cluster.cli("cancel", job)
    piped = lockstep("watch", job, "--coordinator", cluster.address, check=False).stdout
    assert "\nstep 1/" in piped
    assert not re.search("[\x1b\r█]", piped)


def test_logs_can_be_cut_to_a_rank_and_to_their_end(tmp_path, cluster):
    cluster.worker("a", 2)
    job = cluster.submit(command_job(tmp_path, "sh", "-c", "seq $((RANK * 3))", workers={"min": 2}))
    assert cluster.cli("logs", job, "-f", "--rank", 0) == ""
    assert cluster.cli("logs", job, "--tail", 2) == "[a rank 1] 2\n[a rank 1] 3\n"


def test_bash_completes_commands_flags_and_jobs(tmp_path, cluster):
    cluster.submit(command_job(tmp_path, "true", name="nightly $(run)"))

    def complete(*words):
        script = """
            source <(lockstep completion bash)
            COMP_WORDS=("$0" "$@") COMP_CWORD=$#
            _lockstep
            printf '%s\\n' "${COMPREPLY[@]}"
        """
        env = environment(
            LOCKSTEP_COORDINATOR=cluster.address, PATH=f"{BUILD}/bin:{os.environ['PATH']}"
        )
        return call("bash", "-c", script, "lockstep", *words, env=env).strip().splitlines()

    assert complete("wa") == ["wait", "watch"]
    assert complete("logs", "--ra") == ["--rank"]
    assert complete("cancel", "ni") == [r"nightly\ \$\(run\)"]
    assert complete("submit", "") == []


def test_doctor_checks_the_node_and_the_way_back_to_it(cluster):
    def doctor(*flags):
        result = lockstep("doctor", "--json", *flags, check=False)
        return result.returncode, {
            c["check"]: c["state"] for c in json.loads(result.stdout)["checks"]
        }

    assert call(BUILD / "bin/lockstep-trainer", "describe", env=environment()).split()[2] == "0"
    status, states = doctor("--coordinator", cluster.address)
    assert status == 0
    assert list(states) == [
        "driver",
        "gpus",
        "pytorch",
        "nccl",
        "/dev/shm",
        "coordinator",
        "address",
    ]
    assert [states[check] for check in ("pytorch", "coordinator", "address")] == ["ok"] * 3
    cluster.coordinator.signal(9)
    cluster.coordinator.wait()
    status, states = doctor("--coordinator", cluster.address, "--device", "cuda")
    assert (status, states["gpus"], states["coordinator"]) == (1, "failed", "failed")
