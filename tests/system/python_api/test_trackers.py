"""A tracker gets all that the job's events hold, whoever leads. Here it is a function."""

import json
import signal
import subprocess

import pytest
from harness import scripts
from harness.programs import Program, environment, program_path, until
from harness.trackers import figures_of

TRACKER = """
        import json

        def track(step, figures):
            misbehave(step, figures)
            with open("tracked", "a") as file:
                print(json.dumps([step, figures]), file=file)

        def train(steps, in_body=lambda run, number: None):
            run = start(num_workers=0, trackers=[track])
            for step in run.steps(loss, max_steps=steps):
                optimizer.step()
                run.log(twice=2 * step.number)
                if step.number % 3 == 0:
                    run.evaluate(data, loss, name="val")
                in_body(run, step.number)
            run.log(final=1)
        """


def write_job(folder, body, **keys):
    return scripts.write_job(folder, TRACKER + body, **keys)


def tracked(folder):
    """Returns the last value for each step and name."""
    rows = map(json.loads, (folder / "tracked").read_text().splitlines())
    return {(step, name): value for step, figures in rows for name, value in figures.items()}


def test_leaders_die_with_a_backlog_until_a_joiner_leads_and_then_at_the_end(tmp_path, cluster):
    body = """
        def misbehave(step, figures):
            # The first leader is lost with steps 3 to 5 undelivered, and the last after the loop.
            if step == 3 and first_to("stuck"):
                wait_for("never")
            if "final" in figures and first_to("died-at-exit"):
                die()
            if step == 11 and first_to("failed"):
                raise OSError("the tracker is down")

        began_at = None

        def in_body(run, number):
            global began_at
            began_at = began_at or number
            if number == 5:
                wait_for("stuck")
            if (number == 6 and run.is_leader and first_to("died")) or (number, began_at) == (9, 1):
                die()

        train(12, in_body)
        """
    cluster.worker("a", 2)
    job = write_job(tmp_path, body, workers={"min": 2, "max": 2, "take_all": True})
    watch = cluster.watch(cluster.submit(job))
    assert watch.wait() == 0
    events = watch.events()
    assert events.values("step", "step") == list(range(1, 13))
    assert tracked(tmp_path) == figures_of(events)
    assert (12, "final") in tracked(tmp_path)
    assert (tmp_path / "died-at-exit").exists()
    assert any(
        "OSError: the tracker is down" in text for text in events.values("warning", "message")
    )


def test_rollback_and_a_restarted_coordinator(tmp_path, cluster):
    body = """
        def misbehave(step, figures):
            Path(f"tracked-{step}").touch()

        def in_body(run, number):
            run.log(attempt=Path("died").exists())
            if number == 2:
                run.save()
            if number == 6:
                wait_for("restarted")
                if first_to("died"):
                    die()

        train(8, in_body)
        """
    cluster.worker("a", 1)
    job = cluster.submit(write_job(tmp_path, body))
    until((tmp_path / "tracked-5").exists)
    cluster.restart_coordinator()
    (tmp_path / "restarted").touch()
    watch = cluster.watch(job)
    assert watch.wait() == 0
    assert watch.events().values("rollback", "step") == [2]
    assert tracked(tmp_path) == figures_of(watch.events())
    assert [tracked(tmp_path)[step, "attempt"] for step in range(1, 9)] == [0, 0] + [1] * 6


def test_stopped_run_has_delivered_the_steps_in_its_checkpoint(tmp_path):
    body = """
        def misbehave(step, figures):
            if step > 1:
                wait_for("saved")

        def in_body(run, number):
            if number >= 4:
                Path("trained").touch()
                time.sleep(0.02)

        train(10**6, in_body)
        """
    job = write_job(tmp_path, body, checkpoint={"dir": "out", "every_steps": 0})
    with Program("lockstep", "run", job, "--workers", 1, "--json") as running:
        until((tmp_path / "trained").exists)
        running.signal(signal.SIGTERM)
        until(lambda: list(tmp_path.glob("out/*/manifest.json")))
        (tmp_path / "saved").touch()
        running.wait()
    assert running.events().finished["step"] >= 4
    assert tracked(tmp_path) == figures_of(running.events())


@pytest.mark.slow
def test_tracker_that_hangs_is_named_and_holds_up_one_checkpoint(tmp_path, cluster):
    body = """
        def misbehave(step, figures):
            wait_for("recovered")

        def in_body(run, number):
            run.save()
            if number == 40:
                Path("recovered").touch()

        train(41, in_body)
        """
    cluster.worker("a", 1)
    watch = cluster.watch(cluster.submit(write_job(tmp_path, body)))
    assert watch.wait() == 0
    (warning,) = watch.events().values("warning", "message")
    assert "checkpoints no longer wait" in warning
    assert tracked(tmp_path) == figures_of(watch.events())


def test_plain_python_delivers_and_says_when_it_cannot(tmp_path):
    body = """
        def misbehave(step, figures):
            if "final" in figures:
                raise ValueError("no room")

        train(5)
        """
    write_job(tmp_path, body)
    result = subprocess.run(
        [program_path("python"), "train.py"],
        cwd=tmp_path,
        env=environment(),
        capture_output=True,
        text=True,
        check=True,
    )
    assert [tracked(tmp_path)[step, "twice"] for step in range(1, 5)] == [2, 4, 6, 8]
    assert "the tracker `track` may lack the last steps: 'ValueError: no room'" in result.stderr
