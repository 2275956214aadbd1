"""Scripts that keep state in odd places either resume to torchrun's bits, or stop and say why."""

import shutil

import pytest
from harness.cli import lockstep
from harness.snapshots import (
    SCRIPTS,
    SnapshotJob,
    assert_same_bits,
    script_environment,
    under_torchrun,
)

pytestmark = pytest.mark.real_processes

HIDDEN = SCRIPTS / "hidden"
# These cannot be resumed. The text names the state, at the first snapshot and at the refusal.
NOT_HELD = {
    "background_thread": "`ready`",
    "libc_rand": "`libc`",
    "rewritten_file": "ours.pt.",
    "running_hash": "`",
    "sqlite_table": "`db`",
}
BY_DEFAULT = {"late_hook", "sqlite_table"}
CASES = [
    pytest.param(script.stem, marks=[] if script.stem in BY_DEFAULT else [pytest.mark.slow])
    for script in sorted(HIDDEN.glob("*.py"))
    if script.stem != "common"
]


@pytest.mark.parametrize("name", CASES)
def test_script_never_succeeds_with_other_weights(tmp_path, cluster, name):
    script = HIDDEN / f"{name}.py"
    job = SnapshotJob(cluster, tmp_path, 2, script, "ours.pt", env={"PACED_STEPS": "50"})
    job.add_node(slots=2)
    job.submit()
    job.snapshot(40)
    before = job.watch.events().values("warning", "message")
    job.kill_rank(1)
    job.next("generation")
    status = job.finish()

    if name in NOT_HELD:
        assert status == 1
        assert NOT_HELD[name] in job.events.finished["error"]
        assert any(NOT_HELD[name] in text for text in before), before
        assert not (tmp_path / "ours.pt").exists()
        assert list((tmp_path / "out").glob("snapshots-*/*/rank0-*/manifest.json"))
    else:
        assert (status, before) == (0, []), job.events.finished
        assert job.events.of("resumed")[0]["step"] >= 40
        under_torchrun(2, script, tmp_path / "theirs.pt")
        assert_same_bits(tmp_path / "ours.pt", tmp_path / "theirs.pt")


BEST_IN_TEMPORARY_FOLDER = """
import tempfile, common, torch
model, optimizer, batches = common.setup()
best = tempfile.mkdtemp(dir="scratch") + "/best.pt"
torch.save(model.state_dict(), best)
for epoch in range(common.EPOCHS):
    for batch in batches:
        common.train_step(model, optimizer, batch)
    if epoch == 0:
        torch.save(model.state_dict(), best)
model.load_state_dict(torch.load(best))
common.finish(model)
"""


@pytest.mark.slow
def test_result_that_was_lost_with_its_folder_is_not_taken_for_a_new_file(tmp_path, cluster):
    shutil.copy(HIDDEN / "common.py", tmp_path)
    (tmp_path / "train.py").write_text(BEST_IN_TEMPORARY_FOLDER)
    (scratch := tmp_path / "scratch").mkdir()
    job = SnapshotJob(cluster, tmp_path, 2, "train.py", "ours.pt", env={"PACED_STEPS": "50"})
    job.add_node(slots=2)
    job.submit()
    job.snapshot(40)
    for folder in scratch.iterdir():
        shutil.rmtree(folder)
    job.kill_rank(1)
    job.next("warning", lambda event: "best.pt is not what the loop had saved" in event["message"])
    assert job.finish() == 1
    assert "best.pt, which has changed since the snapshot" in job.events.finished["error"]


@pytest.mark.parametrize("name", CASES)
def test_rehearsal_fails_exactly_the_scripts_that_cannot_be_resumed(tmp_path, name):
    arguments = ("--nproc-per-node", 2, HIDDEN / f"{name}.py", "ours.pt")
    result = lockstep("rehearse", *arguments, cwd=tmp_path, env=script_environment(), check=False)
    assert result.returncode == (name in NOT_HELD), result.stderr
    assert NOT_HELD.get(name, "The script resumes") in result.stdout + result.stderr
    # Only a script without epochs is short enough to come to its end.
    assert (tmp_path / "ours.pt").exists() == ("EPOCHS" not in (HIDDEN / f"{name}.py").read_text())
