"""TensorBoard, MLflow and Weights & Biases each get one whole run, through every kind of fault."""

import shutil
import signal
import sys

import pytest
import wandb
import wandb_server
from harness import cli, scripts
from harness.programs import Events, Program, environment, until
from harness.trackers import figures_of
from mlflow import MlflowClient
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lockstep import trackers
from lockstep._tracking.writer import Row
from lockstep.trackers import WandB

SCRIPT = """
        from harness.processes import signal_tree

        def children(pid):
            files = Path(f"/proc/{pid}/task").glob("*/children")
            return [int(child) for file in files for child in file.read_text().split()]

        # W&B is to look at nothing but the test's server.
        quiet = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True}
        quiet["x_file_stream_transmit_interval"] = 2
        trackers = [
            lockstep.trackers.TensorBoard("board"),
            lockstep.trackers.MLflow("sweep", params={"lr": 0.1}),
            lockstep.trackers.WandB("tests", config={"lr": 0.1}, settings=quiet),
        ]
        run = start(num_workers=0, trackers=trackers)
        for step in run.steps(loss, max_steps=int(os.environ["STEPS"])):
            optimizer.step()
            run.log(**{"acc@5": step.number, "after_rollback": Path("all-lost").exists()})
            if step.number % 2 == 0:
                run.evaluate(data, loss, name="val")
            in_body(step.number)
        run.log(final=1)
        """


@pytest.fixture
def services(tmp_path, monkeypatch):
    """Yields a job's `env`, and the runs in W&B."""
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    with wandb_server.serve() as (url, runs):
        env = {
            "MLFLOW_TRACKING_URI": (tmp_path / "mlflow").as_uri(),
            "MLFLOW_ALLOW_FILE_STORE": "true",
            "WANDB_MODE": "online",
            "WANDB_BASE_URL": url,
            "WANDB_API_KEY": "0" * 40,
        }
        yield env | {f"WANDB_{name}DIR": str(tmp_path) for name in ("", "CONFIG_", "CACHE_")}, runs


def in_tensorboard(folder):
    (run,) = (folder / "board").iterdir()
    board = EventAccumulator(str(run)).Reload()
    return {(e.step, tag): e.value for tag in board.Tags()["scalars"] for e in board.Scalars(tag)}


def mlflow_run(folder):
    client = MlflowClient((folder / "mlflow").as_uri())
    (run,) = client.search_runs([client.get_experiment_by_name("sweep").experiment_id])
    return client, run


def in_mlflow(folder):
    client, run = mlflow_run(folder)
    metrics = [
        m for key in run.data.metrics for m in client.get_metric_history(run.info.run_id, key)
    ]
    metrics.sort(key=lambda metric: metric.timestamp)
    return {(m.step, m.key.replace("acc_5", "acc@5")): m.value for m in metrics}


def in_wandb(runs):
    (run,) = runs.values()
    return {
        (row["lockstep/step"], name): value
        for row in run.rows()
        for name, value in row.items()
        if not name.startswith(("_", "lockstep/step", "lockstep/event"))
    }


def assert_all_hold(folder, runs, events):
    expected = figures_of(events)
    assert in_tensorboard(folder) == pytest.approx(expected)
    assert in_mlflow(folder) == expected
    assert in_wandb(runs) == expected


def test_lost_leader_rollback_and_end(tmp_path, cluster, services):
    in_body = """
        def lose_node():
            # The trackers' processes go too, with all that they have not sent.
            for child in children("self"):
                signal_tree(child, signal.SIGKILL)
            die()

        def in_body(number):
            if number == 7:
                run.save()
            if number == 5 and run.is_leader and first_to("leader-lost"):
                wait_for("lose-leader")
                lose_node()
            if number == 11 and not Path("all-lost").exists():
                Path(f"at-11-{os.getpid()}").touch()
                wait_for("all-lost")
                lose_node()
        """
    env, runs = services
    cluster.worker("a", 2)
    workers = {"min": 2, "max": 2, "take_all": True, "hang_timeout": 0}
    job = scripts.write_job(tmp_path, in_body + SCRIPT, workers=workers, env=env | {"STEPS": "12"})
    watch = cluster.watch(cluster.submit(job))
    until(lambda: runs and list(tmp_path.glob("mlflow/*/*/metrics/val/loss")))
    (tmp_path / "lose-leader").touch()
    until(lambda: len(list(tmp_path.glob("at-11-*"))) == 2)
    until(
        lambda: (
            runs and (10, "val/loss") in in_wandb(runs) and (10, "val/loss") in in_mlflow(tmp_path)
        )
    )
    (run_in_wandb,) = runs.values()
    (tmp_path / "all-lost").touch()
    assert watch.wait() == 0

    events = watch.events()
    assert events.values("rollback", "step") == [7]
    assert_all_hold(tmp_path, runs, events)
    _, run = mlflow_run(tmp_path)
    assert (run.info.status, run.data.params) == ("FINISHED", {"lr": "0.1"})
    assert run_in_wandb.exit_code == 0


def test_wandb_goes_on_after_the_rows_that_are_old_enough_to_have_arrived(services, monkeypatch):
    for name, value in services[0].items():
        monkeypatch.setenv(name, value)

    def lead(lag, *seqs):
        """Returns where a new leader goes on, which then writes a row for each of `seqs`."""
        monkeypatch.setattr(WandB, "_MARKER_LAG", lag)
        writer = WandB("tests")
        try:
            start = writer._open("run", "job", 0)
            for seq in seqs:
                writer._write([Row(seq, {"loss": 1.0}, 0.0, seq)])
        finally:
            writer._close(finished=False)
            wandb.teardown()
        return start

    assert [lead(3600, 1, 2), lead(0, 1, 2, 3), lead(3600, 3, 4), lead(0)] == [0, 0, 2, 2]


def test_stopped_job_is_whole_and_the_next_continues_its_run(tmp_path, services):
    in_body = """
        def in_body(number):
            if not Path("stopped").exists():
                time.sleep(0.05)
        """
    env, runs = services
    job = scripts.write_job(tmp_path, in_body + SCRIPT, env=env | {"STEPS": "100000"})
    with Program("lockstep", "run", job, "--workers", 1, "--json") as first:
        until(lambda: runs and list(tmp_path.glob("mlflow/*/*/metrics/val/loss")))
        first.signal(signal.SIGTERM)
        first.wait()
    until(lambda: mlflow_run(tmp_path)[1].info.status == "KILLED")
    until(lambda: next(iter(runs.values())).exit_code == 1)
    assert_all_hold(tmp_path, runs, first.events())

    (tmp_path / "stopped").touch()
    steps = f"env.STEPS={first.events().finished['step'] + 3}"
    with Program("lockstep", "run", job, "--workers", 1, "--json", "--set", steps) as second:
        assert second.wait() == 0
    assert len(second.events().of("step")) == 3
    assert_all_hold(tmp_path, runs, Events(first.events() + second.events()))


def test_trackers_that_fail_are_named_and_catch_up(tmp_path, cluster, services):
    in_body = """
        def in_body(number):
            if number == 3:
                wait_for("repaired")
                # This ends the service behind W&B's library, which is the only grandchild.
                for grandchild in (pid for child in children("self") for pid in children(child)):
                    os.kill(grandchild, signal.SIGKILL)
            if number == 4:
                wait_for("noticed")
        """
    env, runs = services
    (tmp_path / "board").write_text("in the way")
    cluster.worker("a", 1)
    env |= {"STEPS": "5"}
    job = scripts.write_job(tmp_path, in_body + SCRIPT, env=env, workers={"hang_timeout": 0})
    watch = cluster.watch(cluster.submit(job))
    watch.event("warning", lambda e: "TensorBoard" in e["message"] and "NotADir" in e["message"])
    until(lambda: list(tmp_path.glob("mlflow/*/*/metrics/val/loss")))
    until(lambda: runs and in_wandb(runs))
    (tmp_path / "board").unlink()
    (tmp_path / "repaired").touch()
    watch.event("warning", lambda event: "WandB has failed" in event["message"])
    (tmp_path / "noticed").touch()
    assert watch.wait() == 0
    assert_all_hold(tmp_path, runs, watch.events())


def test_plain_python_with_wandb_offline(tmp_path, services):
    scripts.write_job(tmp_path, "\n        in_body = print" + SCRIPT)
    env = environment(**services[0] | {"STEPS": "4", "WANDB_MODE": "offline"})
    with Program("python", "train.py", env=env, prefix=["env", "-C", str(tmp_path)]) as script:
        assert script.wait() == 0
    figures = in_mlflow(tmp_path)
    assert [figures[step, "acc@5"] for step in (1, 2, 3, 4)] == [1, 2, 3, 4]
    assert in_tensorboard(tmp_path) == pytest.approx(figures)
    (offline,) = tmp_path.glob("wandb/offline-*/*.wandb")
    assert offline.read_bytes().count(b"train/loss") >= 4


def test_fresh_job_and_one_in_another_folder_each_begin_a_run(tmp_path):
    body = """
        run = start(num_workers=0, trackers=[lockstep.trackers.TensorBoard("board")])
        for _ in run.steps(loss, max_steps=int(os.environ["STEPS"])):
            optimizer.step()
        """
    job = scripts.write_job(tmp_path, body, env={"STEPS": "2"})
    runs = [cli.run(job, 1), cli.run(job, 1, "--fresh")]
    shutil.copytree(tmp_path / "out", tmp_path / "branch")
    branch = ("--set", f"checkpoint.dir={tmp_path}/branch", "--set", "env.STEPS=4")
    runs.append(cli.run(job, 1, *branch))
    back = ("--fresh", "--resume-from", runs[0].finished["checkpoint"], "--set", "env.STEPS=3")
    runs.append(cli.run(job, 1, *back))
    boards = [EventAccumulator(str(tmp_path / "board" / run.finished["job"])) for run in runs]
    steps = [[event.step for event in board.Reload().Scalars("train/loss")] for board in boards]
    assert steps == [[1, 2], [1, 2], [3, 4], [3]]


def test_settings_that_would_lose_the_run_are_refused(tmp_path, cluster):
    with pytest.raises(TypeError, match="remove `resume`"):
        trackers.WandB(resume="never")
    with pytest.raises(ValueError, match="not a URL"):
        trackers.TensorBoard("s3://bucket/runs")
    cluster.worker("a", 1)
    (code := tmp_path / "code").mkdir()
    (code / "train.py").write_text("import lockstep\nlockstep.trackers.TensorBoard('runs')")
    (code / "job.yaml").write_text(f"command: [{sys.executable}, train.py]")
    watch = cluster.watch(cluster.submit(code / "job.yaml"))
    watch.wait()
    assert "give an absolute path" in watch.events().finished["error"]
