"""Trainers that drift apart are noticed, and their state is never a checkpoint or a result."""

import re
import textwrap

import pytest
import torch
from harness import scripts
from harness.cli import lockstep
from safetensors.torch import load_file

SET_UP = """
run = start(samples=6000, shuffle=False, num_workers=0)

def flip():
    if run.is_leader and first_to("flipped"):
        model.weight.data[1, 2] += 64
"""


def train(folder, body, **keys):
    (folder / "train.py").write_text(scripts.PRELUDE + SET_UP + textwrap.dedent(body))
    return scripts.run(folder, 2, "train.py", **keys)


def plain_weights(steps):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in torch.randn(6000, 4).split(6)[:steps]:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return dict(model.state_dict())


def assert_plain_weights(checkpoint, steps):
    torch.testing.assert_close(load_file(f"{checkpoint}/model.safetensors"), plain_weights(steps))


def drift_warning(events):
    (warning,) = (text for text in events.values("warning", "message") if "differed" in text)
    return warning


def test_flip_is_named_within_100_steps_and_the_job_starts_over(tmp_path):
    body = """
    for step in run.steps(loss, max_steps=150):
        optimizer.param_groups[0]["lr"] = 0.1 if step.number <= 3 else 0
        optimizer.step()
        if step.number == 40:
            flip()
    """
    events = train(tmp_path, body)
    step = re.match(r"after step (\d+) .* in the model's weight;", drift_warning(events))[1]
    assert 40 <= int(step) < 140
    assert_plain_weights(events.finished["checkpoint"], 3)


@pytest.mark.parametrize(
    ("after_the_flip", "every_steps", "steps"),
    [
        ("pass", 3, 8),
        ("run.save('best')", 0, 8),
        ("run.is_leader and run.save('best')", 0, 8),
        ("break", 0, 6),
    ],
)
def test_no_checkpoint_holds_a_flip(tmp_path, after_the_flip, every_steps, steps):
    body = f"""
    for step in run.steps(loss, max_steps=8):
        optimizer.step()
        if step.number == 2:
            run.save()
        if step.number == 6:
            flip()
            {after_the_flip}
    """
    events = train(tmp_path, body, checkpoint={"every_steps": every_steps, "keep": 9})
    assert drift_warning(events).startswith("after step 6 the state of rank 1")
    assert events.values("resumed", "step") in ([2], [3])
    assert 6 in events.values("checkpoint", "step")
    for checkpoint in events.of("checkpoint"):
        assert_plain_weights(checkpoint["path"], checkpoint["step"])
    assert_plain_weights(events.finished["checkpoint"], steps)


def test_difference_that_returns_fails_the_job_and_leaves_no_result(tmp_path):
    body = """
    for epoch in run.epochs(1, max_steps=4):
        for step in epoch.steps(loss):
            optimizer.step()
        run.values["pid"] = os.getpid()
    """
    events = train(tmp_path, body)
    assert "the part 'values'" in drift_warning(events)
    assert events.finished["state"] == "failed"
    assert "for the second time" in events.finished["error"]
    assert lockstep("export", tmp_path / "out", tmp_path / "model.pt", check=False).returncode == 1


def test_joiner_that_lacks_an_unregistered_scheduler_fails_the_job_at_once(tmp_path):
    body = """
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    for step in run.steps(loss, max_steps=20):
        optimizer.step()
        scheduler.step()
        if step.number == 5 and not run.is_leader and first_to("died"):
            die()
    """
    events = train(tmp_path, body)
    assert events.finished["state"] == "failed"
    assert "the part 'optimizer', right after a trainer had joined" in events.finished["error"]


def test_trainers_that_train_other_parameters_are_noticed_before_the_update(tmp_path):
    body = """
    for step in run.steps(loss, max_steps=8):
        optimizer.step()
        if step.number == 4 and run.is_leader and first_to("transposed"):
            model.weight.data = model.weight.data.t().contiguous().t()
    """
    events = train(tmp_path, body)
    assert drift_warning(events).startswith("after step 4 the trainers differed in the names")
    assert_plain_weights(events.finished["checkpoint"], 8)
