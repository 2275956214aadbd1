"""The loop, seen from a user's program."""

import numpy as np
import pytest
import torch
from harness import probe
from harness.cli import lockstep, run
from harness.programs import Events

SEED = 5


def one_step(folder, data, trainers, micro_batches, **settings):
    """The gradients that each trainer's first body saw, and each micro-batch's samples."""
    samples = len(data[0])
    sizes = {"global_batch": samples, "micro_batch": samples // micro_batches}
    job = probe.write_job(folder, data, **sizes, shuffle=False, weights_seed=SEED, **settings)
    events = run(job, trainers)
    seen = [note["gradients"] for note in probe.notes(folder, "gradients")]
    assert seen == [seen[0]] * trainers
    cut = [range(j, samples, micro_batches) for j in range(micro_batches)]
    return events.of("step")[0], seen[0], cut


def assert_gradients(seen, model):
    expected = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    actual = {name: torch.tensor(values) for name, values in seen.items() if values is not None}
    torch.testing.assert_close(actual, {name: grad.flatten() for name, grad in expected.items()})


def test_sizes_that_divide_nothing_count_every_sample_once(tmp_path):
    job = probe.write_job(tmp_path, probe.make_data(25), global_batch=12, micro_batch=4)
    events = run(job, 3)
    trained = [i for step in probe.samples_by_step(tmp_path).values() for ids in step for i in ids]
    assert sorted(trained) == list(range(25))
    assert events.values("step", "samples") == [12, 12, 1]
    (epoch,) = events.of("epoch")
    assert (epoch["samples"], epoch["eval"]["samples"], epoch["eval"]["id"]) == (25, 10, 4.5)
    # Once after the epoch and once after the loop, shared among the trainers.
    evaluated = [i for note in probe.notes(tmp_path, "evaluated") for i in note["evaluated"]]
    assert sorted(evaluated) == sorted(2 * list(range(10)))


@pytest.mark.parametrize(
    ("either_probe", "trainers"), [("c++", 1), ("c++", 3), ("python", 2)], indirect=["either_probe"]
)
def test_token_weights_give_the_gradient_of_the_whole_batch(tmp_path, either_probe, trainers):
    inputs, labels = probe.make_data(8, tokens=100)
    for j, labelled in enumerate([37, 200, 1, 0]):
        labels[j::4] = np.where(
            np.arange(200).reshape(2, 100) < labelled, labels[j::4], probe.IGNORED
        )
    step, seen, _ = one_step(tmp_path, (inputs, labels), trainers, 4, command=either_probe)
    loss, model = probe.reference(inputs, labels, SEED)
    assert_gradients(seen, model)
    assert step["loss"] == pytest.approx(loss)
    assert step["metrics"]["id"] == pytest.approx((37 * 2 + 200 * 3 + 1 * 4) / 238)


@pytest.mark.parametrize(
    ("either_probe", "trainers", "user"),
    [("c++", 1, 0), ("c++", 2, 2), ("c++", 3, 3), ("c++", 2, None), ("python", 2, 3)],
    indirect=["either_probe"],
)
def test_branch_is_reduced_if_any_micro_batch_used_it(tmp_path, either_probe, trainers, user):
    inputs, labels = probe.make_data(8)
    if user is not None:
        inputs[user, 0, 0] = 1000
    _, seen, cut = one_step(tmp_path, (inputs, labels), trainers, 4, command=either_probe)
    assert_gradients(seen, probe.reference(inputs, labels, SEED, cut)[1])
    assert seen["never.weight"] is None
    assert (seen["rare.weight"] is None) == (user is None)


def test_gradient_is_clipped_once_after_the_reduction(tmp_path, either_probe):
    inputs = np.array([[[-900, 0, 0, 0]], [[0, -200, 0, 0]]], dtype=np.float32)
    scores = probe.reference(inputs, np.zeros((2, 1), int), SEED)[1].trunk(torch.from_numpy(inputs))
    labels = scores.argmin(2).numpy()  # As wrong as can be, so both gradients are large.
    _, seen, _ = one_step(tmp_path, (inputs, labels), 2, 2, clip=0.5, command=either_probe)
    _, model = probe.reference(inputs, labels, SEED)
    assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 100
    assert_gradients(seen, model)


def test_all_trainers_begin_with_one_set_of_weights_and_end_with_one(tmp_path):
    # More trainers than micro-batches, so one never has any work.
    run(
        probe.write_job(tmp_path, probe.make_data(16), global_batch=4, micro_batch=2, noisy=True), 3
    )
    endings = probe.notes(tmp_path, "weights")
    assert endings == [endings[0]] * 3


def test_random_streams_follow_the_micro_batch_through_a_resume(tmp_path, either_probe):
    def draws(folder, plan):
        for trainers, max_steps in plan:
            sizes = {"global_batch": 8, "micro_batch": 2, "max_steps": max_steps, "epochs": 2}
            run(
                probe.write_job(
                    folder, probe.make_data(32), **sizes, noisy=True, command=either_probe
                ),
                trainers,
            )
        steps = probe.micro_batches(folder)
        return {(step, *n["trained"]): n["random"] for step, notes in steps.items() for n in notes}

    undisturbed = draws(tmp_path / "a", [(1, 8)])
    assert len(set(undisturbed.values())) == 32
    assert draws(tmp_path / "b", [(2, 3), (3, 8)]) == undisturbed


def test_step_without_weight_or_with_nan_is_skipped_by_all(tmp_path):
    inputs, labels = probe.make_data(16)
    labels[4:8] = probe.IGNORED
    inputs[9, 0, 0] = np.nan
    sizes = {"global_batch": 4, "micro_batch": 2, "eval_samples": 4}
    events = run(probe.write_job(tmp_path, (inputs, labels), **sizes, shuffle=False, noisy=True), 2)
    assert events.values("step", "step") == [1, 4]
    weightless, not_finite = events.of("skipped")
    assert (weightless["step"], not_finite["step"]) == (2, 3)
    assert "not finite on rank 1" in not_finite["reason"]
    assert events.of("epoch")[0]["eval"]["loss"] is not None


def test_run_of_nan_steps_fails_the_job(tmp_path):
    inputs, labels = probe.make_data(100)
    job = probe.write_job(tmp_path, (inputs * np.nan, labels), global_batch=2, micro_batch=1)
    events = run(job, 2, check=False)
    assert "step 20 the loss or gradient is not finite" in events.finished["error"]


def test_break_ends_the_job_with_a_checkpoint(tmp_path, either_probe):
    sizes = {"global_batch": 4, "micro_batch": 2, "epochs": 5}
    events = run(
        probe.write_job(tmp_path, probe.make_data(16), **sizes, break_at=6, command=either_probe), 2
    )
    assert (events.finished["state"], events.finished["step"]) == ("succeeded", 6)
    assert events.values("checkpoint", "step") == [6]


def test_evaluation_in_a_body_leaves_the_result_as_it_was(tmp_path):
    settings = {"global_batch": 4, "micro_batch": 2, "noisy": True, "weights_seed": SEED}
    plain = run(probe.write_job(tmp_path / "a", probe.make_data(24), **settings), 2)
    busy = run(
        probe.write_job(tmp_path / "b", probe.make_data(24), **settings, evaluate_every=2), 2
    )
    assert [(e["name"], e["step"]) for e in busy.of("eval")][:3] == [
        ("interim", s) for s in (2, 4, 6)
    ]
    assert busy.finished["weights_hash"] == plain.finished["weights_hash"]


def test_exception_in_the_loss_is_given_as_the_cause(tmp_path):
    fault = {"at": "forward", "step": 1, "do": "throw"}
    job = probe.write_job(
        tmp_path,
        probe.make_data(16),
        {"workers": {"max_restarts": 0}},
        global_batch=4,
        micro_batch=2,
        faults=[fault],
    )
    result = lockstep("run", job, "--workers", 2, "--json", check=False)
    error = Events.parse(result.stdout.splitlines()).finished["error"]
    assert result.returncode == 1
    assert error.endswith("on local failed: the probe gave up at forward")


def test_failure_after_the_loop_fails_the_job(tmp_path):
    fault = {"at": "after_loop", "do": "throw"}
    job = probe.write_job(
        tmp_path, probe.make_data(16), global_batch=4, micro_batch=2, faults=[fault]
    )
    finished = run(job, 2, check=False).finished
    assert (finished["state"], finished["step"]) == ("failed", 4)
    assert "gave up at after_loop" in finished["error"]
