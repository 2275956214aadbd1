"""A checkpoint folder that fails for a while, or hangs."""

import errno
import os
import re
from pathlib import Path

import pytest
from harness.cli import run
from harness.jobs import write_job
from harness.processes import kill
from harness.programs import BUILD, Cluster, Program, environment, until

HANG = 0
ENDLESS = {"epochs": 10**6, "checkpoint": {"dir": "out", "every_steps": 10}}


class Mount:
    """The view that one node has of the files; see tests/programs/flaky_storage.cc."""

    def __init__(self, cluster: Cluster, folder: Path, node: str) -> None:
        self._rule = folder / f"{node}.rule"
        library = str(BUILD / "lib/libflaky_storage.so")
        cluster.worker(node, env=environment(LD_PRELOAD=library, FLAKY_STORAGE=str(self._rule)))

    def fail(self, error: int, paths: str) -> None:
        draft = self._rule.with_suffix(".draft")
        draft.write_text(f"{error} {paths}")
        draft.rename(self._rule)

    def hangs(self) -> bool:
        return Path(f"{self._rule}.hung").exists()

    def recover(self) -> None:
        self._rule.unlink()


def warning(watch: Program, text: str) -> str:
    return str(watch.event("warning", lambda event: text in event["message"])["message"])


@pytest.mark.parametrize(
    ("error", "paths"),
    [
        (errno.EIO, "model.safetensors"),
        (errno.ESTALE, "manifest.json"),
        (errno.ENODEV, "model.safetensors"),
        (errno.EIO, "x.npy"),
    ],
)
def test_passing_error_at_a_restore_is_waited_out(
    tmp_path: Path, cluster: Cluster, error: int, paths: str
) -> None:
    job = write_job(tmp_path)
    run(job, 1, "--set", "max_steps=7")
    mount = Mount(cluster, tmp_path, "a")
    mount.fail(error, paths)
    watch = cluster.watch(cluster.submit(job))
    warning(watch, os.strerror(error))
    mount.recover()
    assert watch.wait() == 0
    assert watch.events().values("resumed", "step") == [7]


def test_restore_waits_until_it_can_mark_what_was_committed(
    tmp_path: Path, cluster: Cluster
) -> None:
    mount = Mount(cluster, tmp_path, "a")
    mount.fail(HANG, "COMMITTED")
    watch = cluster.watch(cluster.submit(write_job(tmp_path, **ENDLESS)))
    until(mount.hangs)
    (manifest,) = tmp_path.glob("out/*/manifest.json")
    mount.fail(errno.ENOSPC, "COMMITTED")
    kill(watch.event("generation")["members"][0])
    warning(watch, "No space")
    mount.recover()
    assert watch.event("resumed")["path"] == str(manifest.parent)


@pytest.mark.parametrize("paths", ["model.safetensors", "COMMITTED"])
def test_another_trainer_takes_over_a_save_that_hangs(
    tmp_path: Path, cluster: Cluster, paths: str
) -> None:
    Mount(cluster, tmp_path, "a").fail(HANG, paths)
    Mount(cluster, tmp_path, "b")
    checkpoint = {"dir": "out", "every_steps": 0}
    workers = {"min": 2, "max": 2, "hang_timeout": 2}
    watch = cluster.watch(
        cluster.submit(write_job(tmp_path, checkpoint=checkpoint, workers=workers))
    )
    assert re.search(f"{tmp_path}/out made no progress", warning(watch, "will be tried again"))
    assert watch.wait() == 0
    assert cluster.status("small")["checkpoint_node"] == "b"
    assert len(watch.events().of("generation")) == 1


def test_only_trainer_keeps_its_state_through_a_hung_save_and_can_be_cancelled(
    tmp_path: Path, cluster: Cluster
) -> None:
    mount = Mount(cluster, tmp_path, "a")
    mount.fail(HANG, "model.safetensors")
    watch = cluster.watch(
        cluster.submit(write_job(tmp_path, **ENDLESS, workers={"hang_timeout": 2}))
    )
    warning(watch, "made no progress")
    mount.recover()
    cluster.cli("cancel", "small")
    watch.wait()
    events = watch.events()
    assert events.finished["state"] == "cancelled"
    assert events.values("checkpoint", "step")[-1] == events.values("step", "step")[-1]
    assert events.of("rollback") == []


@pytest.mark.slow
def test_another_node_takes_over_a_restore_that_hangs(tmp_path: Path, cluster: Cluster) -> None:
    job = write_job(tmp_path, workers={"min": 2, "max": 2, "hang_timeout": 2})
    run(job, 1, "--set", "max_steps=7")
    mounts = {node: Mount(cluster, tmp_path, node) for node in "ab"}
    for mount in mounts.values():
        mount.fail(HANG, "model.safetensors")
    watch = cluster.watch(cluster.submit(job))
    first = "a" if "of a " in warning(watch, "made no progress") else "b"
    mounts.pop(first).fail(HANG, "00000007")
    mounts.popitem()[1].recover()
    assert watch.event("resumed")["step"] == 7
    watch.event("step")
