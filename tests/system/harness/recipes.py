"""Runs a script of examples/ through a kill and a join."""

import json

from . import chaos
from .cli import run
from .programs import ROOT, environment, program_path, until


def disturb(folder, cluster, *recipe, python=None):
    """Checks that losing a trainer and gaining one changes nothing, and returns the events."""

    def write_job(name, *command):
        (folder / name).mkdir()
        words = [python or program_path("python"), *command, "--reproducible"]
        job = {
            "command": list(map(str, words)),
            "working_dir": ".",
            "workers": {"min": 2, "hang_timeout": 0},
        }
        (folder / name / "job.yaml").write_text(json.dumps(job))
        return folder / name / "job.yaml"

    cluster.worker("a")
    cluster.worker("b", env=environment(VICTIM="1"))
    watch = cluster.watch(
        cluster.submit(write_job("disturbed", ROOT / "tests/programs/disturb.py", *recipe))
    )
    expected = run(write_job("undisturbed", *recipe), 1)

    until(lambda: cluster.status("job")["generation"] == 1)
    cluster.cli("scale", "job", "--min", 1)
    (folder / "disturbed/may-die").touch()

    def joiner_waits():
        status = cluster.status("job")
        assert status["state"] == "running", status
        return status["generation"] == 2 and "waiting for a seat" in str(status["trainers"])

    until(joiner_waits)
    (folder / "disturbed/joiner-ready").touch()
    assert watch.wait() == 0
    events = watch.events()
    assert [len(members) for members in events.values("generation", "members")] == [2, 1, 2]
    chaos.assert_same_run(events, expected)
    assert events.values("eval", "scores") == expected.values("eval", "scores")
    return events
