"""`lockstep list` shows how a sweep's jobs differ, and what each has scored."""

import json
import re

import pytest
from harness import scripts
from harness.cli import lockstep
from harness.jobs import command_job, write_job
from harness.programs import until


def table(cluster):
    """Returns the rows of `lockstep list`, each as a dict by the columns' heads."""
    head, *lines = cluster.cli("list").splitlines()
    starts = [match.start() for match in re.finditer(r"(?:^|(?<=   ))\S", head)]
    spans = list(zip(starts, [*starts[1:], None], strict=True))
    return [{head[a:b].strip(): line[a:b].strip() for a, b in spans} for line in lines]


def test_built_in_jobs_show_their_overrides_and_scores_also_after_a_restart(tmp_path, cluster):
    cluster.worker("a", 1)
    file, scores = write_job(tmp_path, workers={"max": 1}), []
    for index, change in enumerate(["optimizer.lr=0.1", "optimizer.lr=0.001", "model.hidden=[8]"]):
        job = cluster.submit(file, "--set", change, "--set", f"checkpoint.dir={tmp_path}/{index}")
        watch = cluster.watch(job)
        assert watch.wait() == 0
        scores.append(watch.events().values("eval", "scores")[-1])
    cluster.restart_coordinator()

    rows = table(cluster)
    assert [row["ARGUMENTS"] for row in rows] == [
        "mlp model.hidden=[16] optimizer.lr=0.1",
        "mlp model.hidden=[16] optimizer.lr=0.001",
        "mlp model.hidden=[8] optimizer.lr=0.01",
    ]
    jobs = json.loads(cluster.cli("list", "--json"))["jobs"]
    for row, job, score in zip(rows, jobs, scores, strict=True):
        assert job["scores"] == {"eval/loss": score["loss"], "eval/accuracy": score["accuracy"]}
        assert job["scores_step"] == 20
        assert float(row["eval/loss"]) == pytest.approx(score["loss"], rel=1e-4)
    assert [job["settings"]["optimizer.lr"] for job in jobs] == ["0.1", "0.001", "0.01"]


def test_twenty_commands_show_only_the_flags_in_which_they_differ(tmp_path, cluster):
    shared = [word for index in range(30) for word in (f"--option-{index}", "the same")]
    file = command_job(tmp_path, "python3", "src/train.py", *shared)
    expected = []
    for index in range(20):
        own = ["--lr", f"-1e-{index % 10}", *["--bf16", "depth=2"] * (index // 10)]
        folder = f"checkpoint.dir={tmp_path}/{index}"
        lockstep("submit", "--coordinator", cluster.address, file, "--set", folder, "--", *own)
        expected.append(" ".join(["train.py", *own]))
    assert [row["ARGUMENTS"] for row in table(cluster)] == expected


def test_secrets_are_not_shown_and_text_stays_text(tmp_path, cluster):
    command = ["env", "HF_TOKEN=s3cret", "sh", "-c", "train --api-key s3cret", "--password"]
    command += ["s3cret s3cret", "go --token \\\n\ts3cret", "https://me:s3cret@host/?token=s3cret"]
    command += ["--db=pg://me:s3cret@host/x", "--max-tokens", "7", "\x1b[2J\nend"]
    job = cluster.submit(command_job(tmp_path, *command, "é" * 5000, env={"RATE": "s3cret"}))
    shown = [cluster.cli(*words) for words in (["list"], ["list", "--json"], ["status", job])]
    assert not any(text in "".join(shown) for text in ("s3cret", "RATE", "\x1b", "\nend"))
    *words, long = cluster.status(job)["command"]
    assert words == [
        *["env", "HF_TOKEN=***", "sh", "-c", "train --api-key ***", "--password", "***"],
        *["go --token \\\n\t***", "https://***@host/?token=***"],
        *["--db=pg://***@host/x", "--max-tokens", "7", "\x1b[2J\nend"],
    ]
    assert 1000 < len(long) < 5000


def test_scores_follow_a_rollback_and_many_names_are_bounded(tmp_path, cluster):
    body = """
        run = start(num_workers=0)
        for step in run.steps(loss, max_steps=9):
            if step.number == 5 and Path("died").exists():
                wait_for("never")
            optimizer.step()
            if step.number == 3:
                run.evaluate(data, loss, name="rare\\n")
            run.evaluate(data, loss)
            run.log(at=step.number, **{f"class_{index}": index for index in range(500)})
            if step.number == 4:
                run.save()
            if step.number == 8:
                wait_for("die")
                Path("died").touch()
                die()
        """
    cluster.worker("a", 1)
    watch = cluster.watch(job := cluster.submit(scripts.write_job(tmp_path, body)))
    watch.event("eval", lambda event: event["step"] == 8)
    until(lambda: cluster.status(job)["logged"]["at"] == 7)
    assert cluster.status(job)["scores_step"] == 8
    (tmp_path / "die").touch()
    watch.event("rollback")
    losses = {(e["name"], e["step"]): e["scores"]["loss"] for e in watch.events().of("eval")}
    cluster.restart_coordinator()

    status = cluster.status(job)
    assert status["scores"] == {"eval/loss": losses["eval", 4], "rare\n/loss": losses["rare\n", 3]}
    assert (status["scores_step"], status["logged"]["at"], len(status["logged"])) == (4, 4, 32)
    assert len(cluster.cli("list").splitlines()) == 2
