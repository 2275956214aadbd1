"""A checkpoint folder whose path leads to another disk on each node."""

import signal

from harness.cli import refusal, run
from harness.jobs import write_job
from harness.programs import Cluster, until

# Each worker has a current folder of its own.
UNSHARED = {"dir": "/proc/self/cwd/out", "every_steps": 10}


def node(cluster, tmp_path, name, disk=None):
    (folder := tmp_path / f"disk-{disk or name}").mkdir(exist_ok=True)
    return cluster.worker(name, prefix=["env", "-C", str(folder)])


def stop(worker):
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0


def test_restart_says_which_node_has_the_checkpoint_and_goes_there(tmp_path, cluster):
    holder = node(cluster, tmp_path, "z")
    job = write_job(tmp_path, epochs=10**6, checkpoint=UNSHARED, workers={"max": 1})
    watch = cluster.watch(cluster.submit(job))
    watch.event("checkpoint")
    stop(holder)
    node(cluster, tmp_path, "a")
    assert "is on node z, and not on a" in watch.event("warning")["message"]
    until(lambda: "node z, which has the checkpoint" in cluster.status("small")["waiting_for"])
    assert "last seen on node z" in refusal(
        "checkpoints", "small", "--coordinator", cluster.address
    )

    renamed = node(cluster, tmp_path, "y", disk="z")
    watch.event("step", after=watch.event("resumed"))
    assert watch.events().of("rollback") == []

    # A new job in the same folder is first placed on the wrong node too.
    cluster.cli("cancel", "small")
    watch.wait()
    second = cluster.watch(cluster.submit(job))
    assert second.event("resumed")["step"] == watch.events().finished["step"]
    assert second.event("generation")["members"][0]["node"] == "y"
    cluster.cli("cancel", "small", "--now")

    stop(renamed)
    third = cluster.watch(cluster.submit(job))
    assert "bring that node back, or pass --fresh" in third.event("finished")["error"]
    # So that the runs cannot be mixed up when that node is back.
    assert "/run2-" in cluster.watch(cluster.submit(job, "--fresh")).event("checkpoint")["path"]


def test_new_coordinator_finds_the_checkpoint_on_any_of_the_first_nodes(tmp_path):
    job = write_job(tmp_path, checkpoint=UNSHARED, workers={"min": 2, "max": 2})
    run(job, 1, "--set", "max_steps=7", "--set", "checkpoint.dir=disk-b/out")
    with Cluster(tmp_path / "state") as cluster:
        node(cluster, tmp_path, "a")
        node(cluster, tmp_path, "b")
        watch = cluster.watch(cluster.submit(job))
        assert watch.wait() == 0
        assert watch.events().values("step", "step") == list(range(8, 21))


def test_damaged_checkpoint_is_named_by_the_listing(tmp_path):
    job = write_job(tmp_path, checkpoint={"dir": "out", "every_steps": 15})
    run(job, 1)
    (file,) = tmp_path.glob("out/*step00000015*/model.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"\xff")
    assert f"{file.parent.name} is damaged: model.safetensors fails" in refusal("checkpoints", job)
