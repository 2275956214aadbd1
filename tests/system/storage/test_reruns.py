"""A job finds the checkpoints of another in its folder, which has ended or is still alive."""

import json
import shutil
from pathlib import Path

import pytest
from harness import probe
from harness.cli import refusal, run
from harness.jobs import contents, write_job
from harness.processes import kill
from harness.programs import Program

SIZES = {"global_batch": 4, "micro_batch": 2, "quiet": True}
ENDLESS = {"epochs": 10**6, "checkpoint": {"dir": "out", "every_steps": 200, "keep": 10**6}}


def start(job: Path, *flags: str) -> Program:
    return Program("lockstep", "run", job, "--workers", 1, "--json", *flags)


def test_job_that_left_its_loop_early_has_ended_unless_its_length_is_raised(tmp_path: Path) -> None:
    job = probe.write_job(tmp_path, probe.make_data(16), **SIZES, epochs=2, break_at=6)
    first = run(job, 1)
    again = run(job, 1)
    assert again.of("step") == []
    assert again.finished["weights_hash"] == first.finished["weights_hash"]
    assert "had ended at step 6" in again.values("warning", "message")[0]
    probe.write_job(tmp_path, probe.make_data(16), **SIZES, epochs=3, break_at=6)
    assert run(job, 1).values("step", "step") == list(range(7, 13))


@pytest.mark.parametrize("change", [["--", "--dropout=0.5"], ["--set", "env.DROPOUT=0.5"]])
def test_finished_job_is_no_result_for_other_arguments(tmp_path: Path, change: list[str]) -> None:
    job = probe.write_job(tmp_path, probe.make_data(16), **SIZES)
    run(job, 1)
    before = contents(tmp_path / "out")
    error = run(job, 1, *change, check=False).finished.get("error", "")
    assert "--fresh" in error
    assert "another name" in error
    assert contents(tmp_path / "out") == before

    probe.write_job(tmp_path, probe.make_data(16), **SIZES, epochs=2)
    longer = run(job, 1, *change)
    assert longer.values("step", "step") == [5, 6, 7, 8]
    assert "was written by" in longer.values("warning", "message")[0]


def test_checkpoint_beyond_the_jobs_end_is_not_its_result(tmp_path: Path) -> None:
    job = write_job(tmp_path)
    run(job, 1)
    assert "of step 20, but this job ends at step 10" in refusal("run", job, "--set", "epochs=1")


@pytest.mark.parametrize("flags", [[], ["--fresh"]])
def test_later_job_in_a_live_folder_is_refused(tmp_path: Path, flags: list[str]) -> None:
    job = write_job(tmp_path, **ENDLESS)
    (tmp_path / "link").symlink_to("out")
    with start(job) as first:
        first.event("step")
        with start(job, "--set", "checkpoint.dir=link", *flags) as second:
            outcome = second.expect(lambda line: json.loads(line) if '"step"' in line else None)
            assert "still using the checkpoint folder" in outcome.get("error", "")
        first.event("step", after=first.events()[-1])
        assert first.events().of("warning") == []


@pytest.mark.slow
def test_of_two_jobs_on_different_machines_the_later_stops_and_the_earlier_keeps_to_its_own(
    tmp_path: Path,
) -> None:
    """Each job has a folder of its own, into which the test moves what the other has saved."""

    def share(path: str, name: str) -> None:
        Path(shutil.copytree(path, tmp_path / "copy")).rename(tmp_path / name)

    with start(write_job(tmp_path / "a", **ENDLESS)) as earlier:
        earlier.event("checkpoint")
        with start(write_job(tmp_path / "b", **ENDLESS)) as later:
            foreign = Path(later.event("checkpoint")["path"])
            share(str(foreign), f"a/out/run1-step99999999-{foreign.name.split('-')[-1]}")
            killed = earlier.events()[-1]
            kill(earlier.event("generation")["members"][0])
            resumed = earlier.event("resumed", after=killed)
            assert resumed["job"] in resumed["path"]

            saved = earlier.event("checkpoint", after=resumed)["path"]
            share(saved, f"b/out/{Path(saved).name}")
            assert f"job {resumed['job']} is still using" in later.event("finished")["error"]
        earlier.event("checkpoint", after=earlier.events()[-1])
