"""Python trainers that differ, hang, catch exceptions or resume with other settings."""

import json

import pytest
import torch
import torch.nn.functional as F
from harness import scripts
from harness.cli import lockstep, run
from harness.programs import BUILD, Events, environment, until
from torch import nn


def warnings_of(events):
    return events.values("warning", "message")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two trainers have data of their own. The leader takes its time once, and then hangs."""
    folder = tmp_path_factory.mktemp("pair")
    job = scripts.write_job(
        folder,
        """
        class Data:
            labels = torch.arange(24) + first_to("shifted")

            def __len__(self):
                return 24

            def __getitem__(self, index):
                return torch.ones(4), self.labels[index], torch.utils.data.get_worker_info().seed

        def noting(batch):
            seed[:] = batch[2][:1].tolist()
            return loss(batch[0])

        def wait_in_vain():
            wait_for("nothing")

        seed, model = [], nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run = lockstep.Run(model, optimizer, Data(), global_batch=6, num_workers=1)
        for step in run.steps(noting, max_steps=9):
            optimizer.step()
            Path(f"seed-{seed[0]}").touch()
            if step.number == 2 and run.is_leader:
                with lockstep.long_task("upload"):
                    time.sleep(4)
            if step.number == 3 and run.is_leader:
                wait_in_vain()
        """,
        workers={"min": 2, "hang_timeout": 2, "max_restarts": 0},
    )
    result = lockstep("run", job, "--workers", 2, "--json", check=False)
    return folder, Events.parse(result.stdout.splitlines()), result.stderr


def test_trainers_workers_have_different_seeds(pair):
    assert len(list(pair[0].glob("seed-*"))) == 2


def test_difference_in_the_trainers_samples_is_named(pair):
    (warning,) = (each for each in warnings_of(pair[1]) if "data differs" in each)
    assert "other values in batch[1] (int64)." in warning


def test_job_says_once_that_it_cuts_the_batch(pair):
    assert sum("no micro_batch was given" in each for each in warnings_of(pair[1])) == 1


def test_long_task_is_no_hang_and_a_hang_shows_its_stack(pair):
    _, events, log = pair
    assert events.finished["step"] == 2
    assert "long_task) in the step's body" in events.finished["error"]
    assert "in wait_in_vain" in log
    assert "in _worker_loop" in log


def test_long_task_shows_in_the_status_and_ends_at_its_timeout(tmp_path, impatient_cluster):
    body = """
        for step in start(num_workers=0).steps(loss, max_steps=9):
            with lockstep.long_task("upload"):
                wait_for("uploaded")
            with lockstep.long_task("samples", timeout=1):
                wait_for("nothing")
        """
    cluster = impatient_cluster
    cluster.worker("a")
    job = cluster.submit(scripts.write_job(tmp_path, body, workers={"max_restarts": 0}))
    until(lambda: "in the long task 'upload'" in cluster.cli("status", job))
    (tmp_path / "uploaded").touch()
    assert cluster.watch(job).event("finished")["error"].endswith("in the long task 'samples'")


def test_given_micro_batch_stays_whole_and_the_status_names_idle_slots(tmp_path, cluster):
    body = """
        torch.manual_seed(0)
        model, data = nn.Linear(4, 4), torch.randn(24, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run = lockstep.Run(
            model, optimizer, data, global_batch=8, micro_batch=8, shuffle=False, num_workers=0
        )
        contrast = lambda x: nn.functional.cross_entropy(model(x) @ x.T, torch.arange(len(x)))
        for step in run.steps(contrast, max_steps=3):
            optimizer.step()
            wait_for("seen")
        """
    cluster.worker("a", 2)
    job = cluster.submit(scripts.write_job(tmp_path, body, workers={"min": 2, "max": 2}))
    watch = cluster.watch(job)
    watch.event("generation")
    status = cluster.cli("status", job)
    (tmp_path / "seen").touch()
    assert watch.wait() == 0

    torch.manual_seed(0)
    model, data, expected = nn.Linear(4, 4), torch.randn(24, 4), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in data.split(8):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x) @ x.T, torch.arange(8))).backward()
        optimizer.step()
        expected.append(loss.item())
    assert watch.events().values("step", "loss") == pytest.approx(expected, rel=1e-5)
    assert "micro_batch 8 is kept whole, so a step is as short on 1 of 2 slots" in status


def test_trainer_with_another_split_is_refused(tmp_path, cluster):
    body = """
        model = nn.Linear(4, 4)
        torch.manual_seed(int(os.environ["SPLIT"]))
        train, _ = torch.utils.data.random_split(torch.ones(30, 4), [24, 6])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        data = torch.utils.data.ConcatDataset([train])
        run = lockstep.Run(model, optimizer, data, global_batch=6, micro_batch=2, num_workers=0)
        for step in run.steps(loss, max_steps=10**9):
            time.sleep(0.05)
        """
    cluster.worker("a", env=environment(SPLIT="1"))
    watch = cluster.watch(cluster.submit(scripts.write_job(tmp_path, body, workers={"max": 2})))
    first = watch.event("step")
    cluster.worker("b", env=environment(SPLIT="2"))

    def outcome(line):
        event = json.loads(line)
        return event if event["event"] in ("warning", "generation") else None

    refusal = watch.expect(outcome, first["seq"]).get("message", "")
    assert "differs from the job: data: Subset 1 (seed its split) is [" in refusal


@pytest.mark.slow
@pytest.mark.real_processes
def test_job_with_an_unseeded_split_fails_at_its_start(tmp_path):
    body = """
        model = nn.Linear(4, 4)
        train, _ = torch.utils.data.random_split(torch.ones(30, 4), [24, 6])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        list(lockstep.Run(model, optimizer, train, global_batch=6).steps(loss, max_steps=2))
        """
    events = run(scripts.write_job(tmp_path, body, workers={"min": 2}), 2, check=False)
    assert "data: Subset 1 (seed its split)" in events.finished.get("error", "")
    assert warnings_of(events) == []


@pytest.mark.parametrize("least", [1, 2])
def test_others_go_on_without_a_trainer_that_has_caught_an_exception(tmp_path, cluster, least):
    body = """
        run = start(num_workers=0)
        try:
            for step in run.steps(loss, max_steps=9):
                if step.number == 3 and first_to("raised"):
                    raise OSError
                optimizer.step()
        except OSError:
            wait_for("nothing")
        """
    cluster.worker("a", 2)
    workers = {"min": least, "max": 2, "hang_timeout": 0}
    watch = cluster.watch(cluster.submit(scripts.write_job(tmp_path, body, workers=workers)))
    assert watch.wait() == 0
    assert watch.events().values("step", "step") == list(range(1, 10))
    assert "left its loop by an exception" in watch.events().values("generation", "reason")[1]


def test_others_finish_an_evaluation_whose_exception_a_trainer_has_caught(tmp_path):
    body = """
        def check(batch):
            if first_to("raised"):
                raise OSError
            return batch.float().mean()

        run = start(num_workers=0)
        for epoch in run.epochs(2):
            for step in epoch.steps(loss):
                optimizer.step()
            try:
                run.evaluate(range(8), check, batch_size=1)
            except OSError:
                pass
        """
    events = run(scripts.write_job(tmp_path, body, workers={"min": 2, "hang_timeout": 0}), 2)
    assert [event["scores"]["loss"] for event in events.of("eval")] == [3.5, 3.5]


RESUMES = """
    steps, eps, shift = eval(os.environ["SETTINGS"])
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    data = torch.randn(24, 4) + shift
    run = lockstep.Run(model, optimizer, data, global_batch=6, num_workers=0)
    optimizer.param_groups[0]["eps"] = eps
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    run.register("scheduler", scheduler)
    for step in run.steps(loss, max_steps=int(os.environ["END"])):
        optimizer.step()
        scheduler.step()
    """


def test_resume_names_each_setting_that_it_overrides_and_data_that_has_changed(tmp_path):
    job = scripts.write_job(tmp_path, RESUMES)

    def train(end, *settings):
        return warnings_of(run(job, 1, env=environment(END=str(end), SETTINGS=repr(settings))))

    assert train(2, 20, 1e-6, 0) == train(5, 20, 1e-6, 0) == []
    data, settings = train(8, 40, 1e-4, 1)
    assert "the data differs from the checkpoint's" in data
    assert settings.endswith(
        ": optimizer.param_groups[0].eps is 1e-06, not 0.0001; scheduler.T_max is 20, not 40"
    )


@pytest.mark.slow
@pytest.mark.real_processes
def test_other_threads_run_while_a_run_is_closed(tmp_path):
    """Closing waits for a checkpoint's write here, which waits for a Python thread."""
    body = """
        import gc, threading

        def train():
            for step in start(num_workers=0).steps(loss, max_steps=9):
                if step.number == 2:
                    wait_for("fault-0")
                    threading.Timer(2, Path("go-on").touch).start()
                    raise OSError

        try:
            train()
        except OSError:
            pass
        gc.collect()
        Path("closed").touch()
        """
    (tmp_path / "probe.json").write_text(json.dumps({"faults": [{"at": "saving", "do": "wait"}]}))
    job = scripts.write_job(
        tmp_path,
        body,
        env={"LD_PRELOAD": str(BUILD / "lib/libprobe_faults.so")},
        checkpoint={"dir": "out", "every_steps": 1},
        workers={"max_restarts": 0},
    )
    run(job, 1, check=False)
    assert (tmp_path / "closed").exists()
