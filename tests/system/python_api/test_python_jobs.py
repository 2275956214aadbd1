"""Python trainers under a real coordinator and workers."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from harness import scripts
from harness.cli import lockstep, refusal, run
from harness.processes import descendants, is_alive, kill
from harness.programs import ROOT, Events, environment, program_path, until
from safetensors.torch import load_file


def test_every_optimizer_and_scheduler_survives_a_resume_and_a_join(tmp_path):
    def train(folder, workers, *arguments, python):
        (tmp_path / folder).mkdir(exist_ok=True)
        flags = ("--json", "--workers", workers, f"--set=workers.min={workers}")
        script = ROOT / "tests/programs/zoo_trainer.py"
        env = environment(PYTHON_EXEC=python)
        result = lockstep("run", *flags, script, *arguments, cwd=tmp_path / folder, env=env)
        return Events.parse(result.stdout.splitlines())

    expected = train("undisturbed", 1, 20, python=program_path("python"))
    train("disturbed", 1, 8, python=program_path("python"))
    # Unlike forks, new interpreters differ in their addresses and in how they hash strings.
    events = train("disturbed", 2, 20, 14, python=sys.executable)
    assert events.values("resumed", "step") == [8]
    assert len(events.of("generation")) == 2
    assert not any("differed" in message for message in events.values("warning", "message"))
    assert events.values("step", "loss") == expected.values("step", "loss")[8:]
    assert events.finished["weights_hash"] == expected.finished["weights_hash"]


def test_trainer_that_differs_is_refused_and_the_others_go_on(tmp_path, cluster):
    job = scripts.write_job(
        tmp_path,
        """
        run = start(**eval(os.environ["OPTIONS"]))
        for step in run.steps(loss, max_steps=10**9):
            time.sleep(0.05)
        """,
        workers={"max": 4},
    )
    cluster.worker("usual", env=environment(OPTIONS="{}"))
    watch = cluster.watch(cluster.submit(job))
    watch.event("step")
    differences = {
        "width": "tensor bias is F32[5], not F32[4]",
        "seed": "seed is 5, not 0",
        "samples": "samples is 5, not 24",
    }
    for name in differences:
        cluster.worker(name, env=environment(OPTIONS=repr({name: 5})))
    for name, difference in differences.items():
        warning = watch.event("warning", lambda e, name=name: f"of {name} differs" in e["message"])
        assert difference in warning["message"]
    assert watch.event("step", after=watch.events().of("warning")[-1])["generation"] == 1


RAISES_ON_C = """
    run = start()
    for step in run.steps(loss, max_steps=9):
        if step.number == 3 and "RAISE" in os.environ and first_to("raised"):
            raise ValueError("the <third> step")
        optimizer.step()
    """


def test_exception_on_rank_2_is_the_cause_in_status_and_on_the_terminal(tmp_path, cluster):
    cluster.worker("a", 2)
    cluster.worker("c", env=environment(RAISE="1"))
    job = cluster.submit(
        scripts.write_job(tmp_path, RAISES_ON_C, workers={"min": 3, "max_restarts": 0})
    )
    result = lockstep("watch", job, "--coordinator", cluster.address, check=False)
    cause = "rank 2 on c failed: ValueError: the <third> step"
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].endswith(cause)
    assert cluster.status(job)["error"] == cause
    for shown in (result.stderr, cluster.cli("status", job)):
        assert cause in shown
        assert 'raise ValueError("the <third> step")' in shown


def test_exception_that_the_job_survives_stays_in_its_status(tmp_path, cluster):
    cluster.worker("a", 2, env=environment(RAISE="1"))
    job = cluster.submit(scripts.write_job(tmp_path, RAISES_ON_C, workers={"max": 2}))
    watch = cluster.watch(job)
    assert watch.wait() == 0
    assert watch.events().values("step", "step") == list(range(1, 10))
    failure = cluster.status(job)["last_failure"]
    assert "on a failed: ValueError" in failure["cause"]
    assert 'train.py", line' in failure["traceback"]


def test_heartbeats_and_a_regroup_go_on_while_the_gil_is_held(tmp_path, impatient_cluster):
    cluster = impatient_cluster
    job = scripts.write_job(
        tmp_path,
        """
        import ctypes, threading

        def hold_gil():
            wait_for("hold")
            ctypes.PyDLL(None).system(b"touch held; until [ -e release ]; do sleep 0.01; done")

        run = start()
        threading.Thread(target=hold_gil, daemon=True).start()
        for step in run.steps(loss, max_steps=5):
            if step.number == 2 and "STALL" in os.environ:
                signal.pause()
        """,
        workers={"max": 2},
    )
    cluster.worker("a")
    stalled = cluster.worker("b", env=environment(STALL="1"))
    watch = cluster.watch(cluster.submit(job))

    def seconds_in_all_reduce():
        activity = cluster.status("job")["trainers"][0]["activity"]
        return int(activity.split("(")[1].split()[0]) if "all-reduce" in activity else 0

    watch.event("step")
    until(seconds_in_all_reduce)
    (tmp_path / "hold").touch()
    until((tmp_path / "held").exists)
    held_from = seconds_in_all_reduce()
    until(lambda: seconds_in_all_reduce() > held_from + 2)
    stalled.signal_all(signal.SIGKILL)
    alone = watch.event("generation", lambda e: e["generation"] == 2)
    assert [member["node"] for member in alone["members"]] == ["a"]
    (tmp_path / "release").touch()
    assert watch.wait() == 0


def test_loading_workers_survive_a_regroup_and_die_with_their_trainer(tmp_path, cluster):
    job = scripts.write_job(
        tmp_path,
        """
        run = start(samples=60_000, num_workers=1)
        for step in run.steps(loss, max_steps=10_000):
            time.sleep(0.05)
        """,
        workers={"max": 2},
    )
    cluster.worker("a", 2)
    watch = cluster.watch(cluster.submit(job))
    survivor, victim = watch.event("generation")["members"]
    watch.event("step")
    (kept,), (lost,) = descendants(survivor["pid"]), descendants(victim["pid"])
    tcp = subprocess.check_output(["cat", "/proc/net/tcp", "/proc/net/tcp6"], text=True).split()

    def has_connections(pid):
        return any(os.readlink(entry)[8:-1] in tcp for entry in os.scandir(f"/proc/{pid}/fd"))  # noqa: PTH115

    assert not has_connections(kept)
    kill(victim)
    watch.event("step", lambda e: e["world_size"] == 1)
    assert descendants(survivor["pid"]) == [kept]
    until(lambda: not is_alive(lost))


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    """A job that uses the rest of the API, and loses its leader right after a call of save()."""
    folder = tmp_path_factory.mktemp("busy")
    job = scripts.write_job(
        folder,
        """
        def note(text):
            with open("notes", "a") as notes:
                print(text, file=notes)

        def prepare():
            if first_to("died preparing"):
                die()
            note("prepared")

        lockstep.once_per_node(prepare)
        model = nn.Sequential(torch.compile(nn.Linear(4, 4), backend="eager"))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        wrapper = torch.compile(model, backend="eager")
        run = lockstep.Run(wrapper, optimizer, torch.ones(24, 4), global_batch=6, micro_batch=2)
        run.log(before=1)
        for epoch in run.epochs(3):
            for step in epoch.steps(loss):
                optimizer.step()
                run.log(number=step.number)
                if step.number in (2, 5):
                    files = {"config.json": b"%d" % step.number, "code/train.py": "train.py"}
                    run.save("best", files=files)
                    torch.save(model.state_dict(), f"{step.number}-{os.getpid()}.pt")
                    if step.number == 5 and run.is_leader and first_to("died saving"):
                        die()

        # More than fits into one message, in either direction.
        def predict(ids):
            wide = ids[:, None].expand(-1, 300_000)
            return lockstep.Loss(ids.float().mean(), predictions={"wide": wide})

        wide = run.evaluate(range(40), predict, batch_size=1).predictions["wide"]
        note(f"gathered {wide[:, -1].tolist() == list(range(40))}")
        run.log(after=1)
        if run.is_leader:
            note("led")
        """,
        recovery="in_place",
        workers={"min": 2},
        checkpoint={"dir": "out", "every_steps": 1, "keep": 1},
    )
    return folder, run(job, 2)


def test_node_prepares_once_one_trainer_leads_and_all_get_the_predictions(busy):
    notes = (busy[0] / "notes").read_text().splitlines()
    assert sorted(notes) == ["gathered True", "gathered True", "led", "prepared"]


def test_each_figure_is_logged_once_and_in_order(busy):
    assert busy[1].values("metrics", "values") == [
        {"before": 1},
        *({"number": n} for n in range(1, 13)),
        {"after": 1},
    ]


def test_tags_newest_checkpoint_is_kept_and_exported_with_its_files(busy, tmp_path):
    folder, events = busy
    assert [e["step"] for e in events.of("checkpoint") if e["tags"] == ["best"]] == [2, 5]
    kept = [json.loads(path.read_text())["step"] for path in folder.glob("out/*/manifest.json")]
    assert sorted(kept) == [5, 12]

    lockstep("export", folder / "job.yaml", "--tag", "best", cwd=tmp_path)
    assert (tmp_path / "model-best/config.json").read_text() == "5"
    assert (tmp_path / "model-best/code/train.py").read_text() == (folder / "train.py").read_text()
    compiled = torch.load(next(folder.glob("5-*.pt")))
    expected = {f"0.{name}": compiled[f"0._orig_mod.{name}"] for name in ("weight", "bias")}
    torch.testing.assert_close(
        load_file(tmp_path / "model-best/model.safetensors"), expected, rtol=0, atol=0
    )
    assert refusal("export", folder / "job.yaml", "--tag", "worst").endswith("choose from best")


def test_second_job_in_one_checkpoint_folder_fails_once_it_shows_its_run(tmp_path, cluster):
    job = scripts.write_job(
        tmp_path, "for _ in start().steps(loss, max_steps=10**9): time.sleep(0.1)"
    )
    jobs = [cluster.submit(job) for _ in range(2)]
    cluster.worker("a", 2)
    (error,) = until(lambda: [s["error"] for s in map(cluster.status, jobs) if "error" in s])
    assert "is still using the checkpoint folder" in error


@pytest.mark.real_processes
def test_break_that_python_hides_is_named(tmp_path):
    body = """
        numbered = enumerate(start(num_workers=0).steps(loss, max_steps=9))
        for _ in numbered:
            break
        """
    job = scripts.write_job(tmp_path, body, workers={"max_restarts": 0})
    assert "a variable held its iterator" in run(job, 1, check=False).finished["error"]


def test_script_gets_all_that_follows_its_name(tmp_path):
    (tmp_path / "echo.py").write_text("import sys; print(sys.executable, sys.argv[1:])")
    words = ["--workers", "7", "--", "a b", "--help", "$HOME"]
    env = environment(PYTHON_EXEC=sys.executable)
    result = lockstep("run", "-w", 1, "echo.py", *words, cwd=tmp_path, env=env)
    assert f"{sys.executable} {words}" in result.stdout
    assert "cannot read absent.py" in refusal("run", "absent.py", cwd=tmp_path)
