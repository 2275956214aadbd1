"""A job succeeds only once its leader has run the script to its end, and slow exits count."""

from pathlib import Path

import pytest
import torch
from harness import probe, scripts
from harness.cli import run


def test_ending_runs_again_when_the_leader_dies_in_it(tmp_path: Path) -> None:
    fault = {"at": "after_loop", "do": "kill"}
    job = probe.write_job(
        tmp_path, probe.make_data(16), global_batch=4, micro_batch=2, faults=[fault]
    )
    events = run(job, 1)
    assert "the code after the loop runs again" in events.values("warning", "message")[-1]
    assert events.values("resumed", "path") == [events.finished["checkpoint"]]
    assert events.values("step", "step") == [1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.real_processes
def test_model_file_is_whole_though_the_leader_dies_while_writing_it(tmp_path: Path) -> None:
    body = """
        run = start()
        for step in run.steps(loss, max_steps=100):
            optimizer.step()
            if step.number == 6:
                break
        scores = run.evaluate(data, loss)
        run.log(final=scores["loss"])
        if run.is_leader:
            with open("model.pt", "wb") as file:
                if first_to("died"):
                    torch.save(model.state_dict(), "expected.pt")
                    die()
                torch.save(model.state_dict(), file)
        """
    events = run(scripts.write_job(tmp_path, body), 2)
    ours, expected = (torch.load(tmp_path / name) for name in ("model.pt", "expected.pt"))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
    assert (events.finished["step"], len(events.of("eval")), len(events.of("metrics"))) == (6, 1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("scope", ["global run", "pass"])
@pytest.mark.real_processes
def test_slow_exit_finishes_counts_and_shows_the_scripts_message(
    tmp_path: Path, scope: str
) -> None:
    """A Run that is local to a function closes its connection before the handlers run."""
    body = f"""
        import atexit

        @atexit.register
        def upload():
            time.sleep(7)
            print("uploaded", file=sys.stderr)
            Path("uploaded").touch()

        def main():
            {scope}
            run = start()
            for step in run.steps(loss, max_steps=20):
                if step.number == 5:
                    sys.exit("bad sample; giving up")
                optimizer.step()

        assert first_to("started"), "the exit was not counted"
        main()
        """
    job = scripts.write_job(tmp_path, body, workers={"max_restarts": 0})
    error = run(job, 1, check=False).finished["error"]
    assert error == "rank 0 on local exited with status 1: bad sample; giving up"
    assert (tmp_path / "uploaded").exists()
