"""Snapshots through lockstep.keep(), on storage that is full, and under random faults."""

import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest
from harness.cli import lockstep
from harness.processes import held_snapshot_bytes
from harness.programs import Cluster, until
from harness.services import s3_server
from harness.snapshots import (
    COUNTING,
    SnapshotJob,
    assert_same_bits,
    script_environment,
    under_torchrun,
)

pytestmark = pytest.mark.real_processes


def test_script_that_calls_keep_resumes_without_the_flag(tmp_path, cluster, undisturbed):
    job = SnapshotJob(cluster, tmp_path, 3, COUNTING, "ours.pt", env={"KEEP": "1"}, snapshots=False)
    job.add_node(slots=3)
    job.submit()
    step = job.snapshot(22)["step"]
    job.kill_rank(0)
    assert job.next("resumed")["step"] >= step
    assert job.finish() == 0
    assert_same_bits(tmp_path / "ours.pt", undisturbed(3))


# A restarted script's first backward pass is the one that rebuilds DDP's buckets.
DIES_IN_THE_RESTORE = """
import signal
def die(_):
    os.kill(os.getppid(), signal.SIGSTOP)
    os.kill(os.getpid(), signal.SIGKILL)
if (os.environ["TORCHELASTIC_RESTART_COUNT"], dist.get_rank()) == ("1", 1):
    net[0].weight.register_hook(die)
kept = None
"""


def test_rank_that_dies_in_the_others_restore_is_no_cause_to_stop(tmp_path, cluster, undisturbed):
    # Its worker is frozen, so that rank 0 meets the broken connection before it is stopped.
    script = COUNTING.read_text().replace("kept = None\n", DIES_IN_THE_RESTORE)
    (tmp_path / "train.py").write_text(script)
    job = SnapshotJob(cluster, tmp_path, 2, "train.py", "ours.pt")
    for _ in range(3):
        job.add_node()
    job.submit()
    job.snapshot(10)
    job.kill_rank(0)
    job.next("resumed")
    assert job.finish() == 0
    assert len(job.events.of("generation")) == 3
    assert_same_bits(tmp_path / "ours.pt", undisturbed(2))


@pytest.mark.slow
def test_rehearsal_finds_what_keep_was_not_given(tmp_path):
    def rehearse(text):
        (tmp_path / "train.py").write_text(text)
        words = ("rehearse", "--nproc-per-node", 2, "train.py", "ours.pt")
        return lockstep(*words, cwd=tmp_path, env=script_environment(KEEP="1"), check=False)

    assert rehearse(COUNTING.read_text()).returncode == 0
    forgetful = rehearse(
        COUNTING.read_text().replace("optimizer=optimizer, scheduler=scheduler, ", "")
    )
    assert forgetful.returncode == 1
    assert "was repeated, and `model" in forgetful.stderr


def test_keep_changes_nothing_under_torchrun(tmp_path, undisturbed, monkeypatch):
    expected = undisturbed(3)
    monkeypatch.setenv("KEEP", "1")
    under_torchrun(3, COUNTING, "ours.pt", cwd=tmp_path)
    assert_same_bits(tmp_path / "ours.pt", expected)


def with_small_tmpfs(folder):
    """Returns a prefix that gives a program a file system of 4 MiB in the folder."""
    if subprocess.run(["unshare", "--mount", "true"], check=False).returncode != 0:
        pytest.skip("needs the right to make a mount namespace")
    return (
        "unshare",
        "--mount",
        "sh",
        "-ec",
        'mount -t tmpfs -o size=4m none "$0"; exec "$@"',
        str(folder),
    )


@pytest.mark.parametrize(
    ("full", "complaint"),
    [("/dev/shm", "/dev/shm has too little room"), ("out", "No space left on device")],
)
def test_lack_of_room_gives_a_warning_and_leaves_the_older_snapshot(
    tmp_path, cluster, undisturbed, full, complaint
):
    # The state has 2.3 MB, so there is room for one snapshot only.
    arguments = (4, 380)
    (tmp_path / "out").mkdir()
    checkpoint = {"dir": "out", "every_steps": 1}
    job = SnapshotJob(cluster, tmp_path, 2, COUNTING, "ours.pt", *arguments, checkpoint=checkpoint)
    node = job.nodes[job.add_node(2, with_small_tmpfs(tmp_path / full))]
    job.submit()
    stored = job.watch.event("snapshot", lambda e: "path" in e)
    job.watch.event("warning", lambda e: complaint in e["message"])
    assert list(Path(f"/proc/{node.process.pid}/root{stored['path']}").glob("*/manifest.json"))
    job.kill_rank(1)
    resumed = job.next("resumed")
    assert full == "out" or resumed["step"] == stored["step"]
    assert job.finish() == 0
    assert_same_bits(tmp_path / "ours.pt", undisturbed(2, *arguments))


@pytest.mark.slow
def test_nodes_that_are_all_lost_go_on_from_s3(tmp_path, cluster, undisturbed):
    with s3_server(tmp_path / "server") as variables:
        checkpoint = {"dir": "s3://bucket/run", "every_steps": 1}
        job = SnapshotJob(
            cluster, tmp_path, 2, COUNTING, "ours.pt", env=variables, checkpoint=checkpoint
        )
        job.add_node()
        job.add_node()
        job.submit()
        job.next("snapshot", lambda e: "path" in e and e["step"] > 10)
        job.kill_nodes(job.nodes)
        job.add_node(slots=2)
        assert job.next("resumed")["path"].startswith("s3://bucket/run/snapshots-")
        assert job.finish() == 0
    assert_same_bits(tmp_path / "ours.pt", undisturbed(2))


@pytest.mark.slow
def test_soak(tmp_path):
    """Snapshots follow each other without a pause, so faults meet each of their stages."""
    faults = int(os.environ.get("FAULTS", "200"))
    seed = int(os.environ.get("SEED", random.randrange(10**6)))
    print(f"seed {seed}")
    chance = random.Random(seed)
    # The state has 4 MB, and the epochs are more than the faults leave time for.
    arguments = (faults * 3, 500)
    with Cluster(tmp_path / "state", "--heartbeat-timeout", 2) as cluster:
        keys = {
            "workers": {"min": 3, "max_restarts": 10**6},
            "checkpoint": {"dir": "out", "every_steps": 20},
        }
        env = {"PACED_STEPS": "1000000"}
        job = SnapshotJob(cluster, tmp_path, 3, COUNTING, "ours.pt", *arguments, env=env, **keys)
        for _ in range(4):
            job.add_node()
        job.submit()
        size = job.snapshot()["bytes"]

        def any_node():
            return chance.choice(sorted(job.nodes))

        def drain():
            node = job.nodes.pop(any_node())
            node.signal(signal.SIGTERM)
            node.wait()

        def freeze():
            node = job.nodes[any_node()]
            node.signal_all(signal.SIGSTOP)
            time.sleep(chance.uniform(0.1, 3))
            node.signal_all(signal.SIGCONT)

        kinds = {
            "a process": (10, lambda: job.kill_rank(chance.randrange(3))),
            "a node": (4, lambda: job.kill_nodes([any_node()])),
            "two nodes": (1, lambda: job.kill_nodes(chance.sample(sorted(job.nodes), 2))),
            "every node": (0.5, lambda: job.kill_nodes(job.nodes)),
            "a drain": (2, drain),
            "a freeze": (1, freeze),
            "the coordinator": (1, cluster.restart_coordinator),
        }
        peak, counts = 0, dict.fromkeys(kinds, 0)
        for _ in range(faults):
            (kind,) = chance.choices(list(kinds), [weight for weight, _ in kinds.values()])
            counts[kind] += 1
            kinds[kind][1]()
            while len(job.nodes) < 4:
                job.add_node()
            # Every other fault comes while the last one is still being recovered from.
            if chance.random() < 0.5:
                seen = len(job.watch.events().of("snapshot"))
                until(
                    lambda seen=seen: (
                        len(job.watch.events().of("snapshot")) > seen + 1
                        or job.watch.events().of("finished")
                    )
                )
            assert not job.watch.events().of("finished"), job.watch.events().finished
            time.sleep(chance.uniform(0, 0.5))
            peak = max(
                peak, *(held_snapshot_bytes(node.process.pid) for node in job.nodes.values())
            )
        assert job.finish() == 0, job.events.finished

    paths = job.events.values("resumed", "path")
    print(counts, f"{len(paths)} checked resumes, {sum(map(bool, paths))} from storage")
    print(f"a worker held at most {peak / size:.2f} times a rank's state")
    assert peak <= 4 * size
    under_torchrun(3, COUNTING, "theirs.pt", *arguments, cwd=tmp_path)
    assert_same_bits(tmp_path / "ours.pt", tmp_path / "theirs.pt")
