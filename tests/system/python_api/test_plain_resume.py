"""A program without a worker resumes a checkpoint, as in a notebook, with or without changes."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from harness import cli, jobs, scripts
from harness.programs import Program, environment
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler

import lockstep


@pytest.fixture
def resume(tmp_path, monkeypatch):
    """Returns a function that makes the next Run resume the last one, with changes allowed."""
    monkeypatch.chdir(tmp_path)

    def from_the_last_run(allow="1"):
        (folder,) = Path("checkpoints").iterdir()
        monkeypatch.setenv("LOCKSTEP_RESUME_FROM", str(folder))
        monkeypatch.setenv("LOCKSTEP_ALLOW_CHANGES", allow)

    return from_the_last_run


def newest_manifest():
    runs = Path("checkpoints").glob("*/run*/manifest.json")
    return json.loads(max(runs, key=lambda path: path.stat().st_mtime_ns).read_text())


def test_script_resumes_a_jobs_checkpoint_and_leaves_its_folder_alone(tmp_path):
    body = """
        run = start(num_workers=0, seed=int(os.environ.get("SEED", 0)))
        for step in run.steps(loss, max_steps=10):
            optimizer.step()
            print(step.number, flush=True)
        torch.save(model.state_dict(), "final.pt")
        """
    job = scripts.write_job(tmp_path, body, checkpoint={"dir": "out", "every_steps": 3})
    events = cli.run(job, 2)
    expected = load_file(Path(events.finished["checkpoint"]) / "model.safetensors")
    stored = jobs.contents(tmp_path / "out")

    def plain(source, **variables):
        (tmp_path / "final.pt").unlink(missing_ok=True)
        env = environment(LOCKSTEP_RESUME_FROM=source, **variables)
        prefix = ["env", "-C", str(tmp_path)]
        with Program("python", "train.py", env=env, prefix=prefix, stderr=-2) as program:
            program.wait()
            return program.lines

    (sixth,) = (tmp_path / "out").glob("*-step00000006-*")
    for source, steps in ((str(sixth), ["7", "8", "9", "10"]), ("out/", [])):
        assert [line for line in plain(source) if line.isdigit()] == steps
        torch.testing.assert_close(torch.load(tmp_path / "final.pt"), expected, check_stride=False)
    assert (
        "seed is 1, not 0); to go on from it with these settings, set LOCKSTEP_ALLOW"
        in (plain("out", SEED="1")[-1])
    )
    assert f"LOCKSTEP_RESUME_FROM: {tmp_path}/typo holds no checkpoint" in plain("typo")[-1]
    assert jobs.contents(tmp_path / "out") == stored


def build(lr=0.1, kind=torch.optim.SGD, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    return model, kind(model.parameters(), lr, **settings)


def train(model, optimizer, steps, *schedulers, epochs=99, batch=4, metric=()):
    """Returns the rate of each step."""
    state = {f"scheduler{index}": each for index, each in enumerate(schedulers)}
    data = torch.arange(48.0).view(24, 2) / 48
    run = lockstep.Run(model, optimizer, data, global_batch=batch, num_workers=0, state=state)
    rates = []
    for epoch in run.epochs(epochs, max_steps=steps):
        for _ in epoch.steps(lambda batch: model(batch).square().mean()):
            rates.append(float(optimizer.param_groups[0]["lr"]))
            if schedulers and hasattr(schedulers[-1], "get_last_lr"):
                assert schedulers[-1].get_last_lr() == rates[-1:]
            optimizer.step()
            for scheduler in schedulers:
                scheduler.step(*metric)
    return rates


def plain_rates(optimizer, steps, *schedulers, metric=()):
    rates = []
    for _ in range(steps):
        rates.append(float(optimizer.param_groups[0]["lr"]))
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step(*metric)
    return rates


def warm_up(optimizer):
    return lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3)


# Each makes the schedulers for an optimizer with the rate `lr`, and a job of `n` steps.
SCHEDULES = {
    "none": lambda opt, lr, n: [],
    "lambda": lambda opt, lr, n: [lr_scheduler.LambdaLR(opt, lambda i: min(i / 2, 1 - i / n))],
    "step": lambda opt, lr, n: [lr_scheduler.StepLR(opt, n // 4, 0.5)],
    "milestones": lambda opt, lr, n: [lr_scheduler.MultiStepLR(opt, [n // 4, n // 2])],
    "cosine": lambda opt, lr, n: [lr_scheduler.CosineAnnealingLR(opt, n, 0.001)],
    "restarts": lambda opt, lr, n: [lr_scheduler.CosineAnnealingWarmRestarts(opt, n // 4, 2)],
    "one cycle": lambda opt, lr, n: [lr_scheduler.OneCycleLR(opt, lr, total_steps=n)],
    "cyclic": lambda opt, lr, n: [lr_scheduler.CyclicLR(opt, 0.001, lr, n // 4)],
    "sequential": lambda opt, lr, n: [
        lr_scheduler.SequentialLR(opt, [warm_up(opt), lr_scheduler.CosineAnnealingLR(opt, n)], [3])
    ],
    "chained": lambda opt, lr, n: [
        lr_scheduler.ChainedScheduler([warm_up(opt), lr_scheduler.ExponentialLR(opt, 1 - 1 / n)])
    ],
    "two": lambda opt, lr, n: [warm_up(opt), lr_scheduler.ExponentialLR(opt, 0.9)],
    "plateau": lambda opt, lr, n: [lr_scheduler.ReduceLROnPlateau(opt, factor=0.5, patience=2)],
}


@pytest.mark.parametrize(("lr", "length"), [(0.02, 12), (0.1, 20)], ids=["rate", "length"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_schedule_goes_on_as_if_it_had_begun_with_the_new_settings(resume, capfd, name, lr, length):
    metric = (1.0,) if name == "plateau" else ()

    def made(lr, length):
        model, optimizer = build(lr, momentum=0.9)
        return model, optimizer, SCHEDULES[name](optimizer, lr, length)

    model, optimizer, schedulers = made(0.1, 12)
    rates = train(model, optimizer, 7, *schedulers, metric=metric)
    for end, allow in ((9, "1"), (length, "0")):
        resume(allow)
        model, optimizer, schedulers = made(lr, length)
        rates += train(model, optimizer, end, *schedulers, metric=metric)
    _, optimizer, schedulers = made(lr, length)
    assert rates[7:] == pytest.approx(
        plain_rates(optimizer, length, *schedulers, metric=metric)[7:]
    )
    assert "overridden" not in capfd.readouterr().err


def test_change_of_a_warm_up_that_is_over_leaves_the_rate_alone(resume):
    def made(start_factor):
        model, optimizer = build(0.1)
        warm = lr_scheduler.LinearLR(optimizer, start_factor, total_iters=2)
        return model, optimizer, [warm, lr_scheduler.ExponentialLR(optimizer, 0.9)]

    model, optimizer, schedulers = made(0.01)
    train(model, optimizer, 5, *schedulers)
    resume("1")
    model, optimizer, schedulers = made(0.1)
    assert train(model, optimizer, 7, *schedulers) == pytest.approx([0.1 * 0.9**5, 0.1 * 0.9**6])


@pytest.mark.parametrize(("batch", "steps_left"), [(8, 5), (2, 18)])
def test_schedule_of_a_job_of_epochs_ends_with_it_after_a_change_of_batch(
    resume, batch, steps_left
):
    def made(batch):
        model, optimizer = build(momentum=0.9)
        return model, optimizer, lr_scheduler.OneCycleLR(optimizer, 0.1, 3 * 24 // batch)

    model, optimizer, scheduler = made(4)
    train(model, optimizer, 9, scheduler, epochs=3)
    resume()
    model, optimizer, scheduler = made(batch)
    rates = train(model, optimizer, None, scheduler, epochs=3, batch=batch)
    _, optimizer, scheduler = made(batch)
    assert rates == pytest.approx(plain_rates(optimizer, 3 * 24 // batch, scheduler)[-steps_left:])


def test_rate_in_a_tensor_changes_too(resume):
    for lr, end in ((0.1, 3), (0.02, 5)):
        model, optimizer = build(torch.tensor(lr), torch.optim.AdamW)
        rates = train(model, optimizer, end, lr_scheduler.ExponentialLR(optimizer, 0.5))
        resume()
    assert rates == pytest.approx([0.02 / 8, 0.02 / 16])


def test_settings_outside_the_fingerprint_hold_only_if_changes_are_allowed(resume, capfd):
    class Average:
        def __init__(self, decay):
            self.decay, self.updates = decay, 0

        def step(self):
            self.updates += 1

        def state_dict(self):
            return dict(vars(self))

        def load_state_dict(self, state):
            vars(self).update(state)

    model, optimizer = build()
    model[0].requires_grad_(False)
    train(model, optimizer, 3, Average(0.9))
    frozen = model[0].weight.clone()
    for end, allow, decay in ((5, "0", 0.9), (7, "1", 0.99)):
        resume(allow)
        model, optimizer = build()
        train(model, optimizer, end, average := Average(0.99))
        assert (average.decay, average.updates) == (decay, end)
        assert model[0].weight.equal(frozen) == (allow == "0")
        assert ("Pass --allow-changes" in capfd.readouterr().err) == (allow == "0")
    assert [change["name"] for change in newest_manifest()["changes"]] == [
        "the list of frozen parameters",
        "scheduler0.decay",
    ]


def test_what_the_optimizers_state_would_not_fit_is_refused(resume):
    train(*build(kind=torch.optim.Adam), 2)
    resume()
    model, _ = build()
    for optimizer, complaint in [
        (torch.optim.SGD(model.parameters()), "optimizer is SGD, not Adam"),
        (torch.optim.Adam(model.parameters(), amsgrad=True), "no state for amsgrad=True"),
        (torch.optim.Adam(model[1].parameters()), "other parameters or groups"),
    ]:
        with pytest.raises(lockstep.Error, match=complaint + ".*a resume cannot change that"):
            train(model, optimizer, 4)


def samples_by_epoch(data, batch, end, **options):
    model, optimizer = build()
    run = lockstep.Run(model, optimizer, data, global_batch=batch, num_workers=0, **options)
    seen, steps = [], []

    def loss(batch):
        seen.append(batch.tolist())
        return model(torch.ones(2)).sum()

    for epoch in run.epochs(3, max_steps=end):
        for step in epoch.steps(loss):
            optimizer.step()
            count = batch // options.get("micro_batch", batch)
            steps.append((step.number, epoch.number, [*itertools.chain(*seen[-count:])]))
            seen.clear()
    assert end or run.total_steps in (None, steps[-1][0])
    return steps


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(
    "days",
    [
        [(4, 2), (7, 3), (3, 5), (3, 9), (20, None)],
        [(5, 4), (2, None)],
        [(5, 5), (2, 7), (9, None)],
        [(2, 10), (8, 12), (1, None)],
    ],
    ids=str,
)
def test_each_sample_is_used_once_through_changes_of_the_batch(resume, days, drop_last):
    steps = []
    for batch, end in days:
        steps += samples_by_epoch(range(23), batch, end, drop_last=drop_last)
        resume()

    expected = []
    for epoch in range(3):
        left = torch.randperm(23, generator=torch.Generator().manual_seed(epoch)).tolist()
        while left:
            size = next(batch for batch, end in days if len(expected) < (end or 999))
            if drop_last and len(left) < size:
                break
            expected.append((len(expected) + 1, epoch, left[:size]))
            left = left[size:]
            if drop_last and len(left) < size:
                break
    assert steps == expected


def test_drawn_order_does_not_repeat_its_draws_after_a_change_of_the_batch(resume):
    options = {"order": lambda _, at: torch.randint(10**9, at.shape), "epoch_size": 24}
    steps = samples_by_epoch(range(10**9), 4, 3, **options)
    resume()
    steps += samples_by_epoch(range(10**9), 3, None, **options)
    assert len({sample for _, _, samples in steps for sample in samples}) == 72
    assert [change["name"] for change in newest_manifest()["changes"]] == ["global_batch"]


@pytest.mark.parametrize(
    ("end", "size", "rest"), [(2, 20, range(8, 20)), (2, 6, []), (3, 20, [])], ids=str
)
def test_other_data_goes_on_at_the_same_position_of_an_unfinished_epoch(resume, end, size, rest):
    samples_by_epoch(range(12), 4, end, shuffle=False)
    resume()
    steps = samples_by_epoch(range(size), 4, None, shuffle=False)
    for number, expected in enumerate([rest, range(size), range(size)]):
        assert [i for _, epoch, samples in steps if epoch == number for i in samples] == [*expected]


class Numbers:
    def __init__(self, *shards):
        self.shards = shards

    def read_shard(self, shard):
        return iter(range(shard, shard + 8))


def test_stream_keeps_its_cursors_with_another_batch_and_not_with_other_shards(resume):
    def read(stream, batch, micro_batch, end):
        steps = samples_by_epoch(stream, batch, end, micro_batch=micro_batch, shuffle=False)
        return sorted(itertools.chain.from_iterable(s for _, epoch, s in steps if epoch == 0))

    assert read(Numbers(0, 10), 2, 1, 2) == [0, 1, 10, 11]
    resume()
    with pytest.raises(lockstep.Error, match=r"lanes is 4, not 2.*keep global_batch / micro_batch"):
        read(Numbers(0, 10), 4, 1, 4)
    assert read(Numbers(0, 10), 4, 2, 4) == [2, 3, 4, 5, 12, 13, 14, 15]
    assert read(Numbers(20, 30), 4, 2, 12) == [*range(20, 28), *range(30, 38)]
