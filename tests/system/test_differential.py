"""Whatever a program does and whoever dies, it ends as in plain PyTorch, or is refused."""

import concurrent.futures
import dataclasses
import json
import os
import random
import shutil
import threading
from pathlib import Path

import pytest
import torch
from differential import reference
from differential.program import Plan

TRAINER = Path(__file__).parent / "differential/trainer.py"
# The reference changes the default type and the seed.
one_reference_at_a_time = threading.Lock()


def check(forks, folder, plan, sittings, **keys):
    """Each sitting is a job of so many trainers, which resumes the last and ends after an epoch."""
    folder.mkdir()
    (folder / "plan.json").write_text(json.dumps(dataclasses.asdict(plan)))
    for trainers, epochs in sittings:
        events = forks.run(folder, trainers, TRAINER, epochs, **keys)
        error = events.finished.get("error", "")
        if any(refusal in error for refusal in plan.refusals):
            return "refused"
        assert events.finished["state"] == "succeeded", error
        # Going back would hide a fault of ours.
        assert not [text for text in events.values("warning", "message") if "differed" in text]
    assert "step_in_loss" not in plan.in_loss
    with one_reference_at_a_time:
        expected = reference.train(plan)
    in_float32 = "Float32" in plan.layers or any("cast" in row[1] for row in plan.between_epochs)
    tolerance = 1e-4 if in_float32 else 1e-8
    result = torch.load(folder / "result.pt")
    torch.testing.assert_close(result, expected, atol=tolerance, rtol=tolerance)
    return "equal"


def check_seed(backends, folder, seed):
    plan, chance = Plan.draw(seed), random.Random(-seed)
    sittings = [(chance.randint(1, 3), plan.epochs)]
    if chance.random() < 0.3:
        sittings.insert(0, (chance.randint(1, 3), chance.randrange(1, plan.epochs)))
    backend = chance.choice(sorted(backends))
    workers = {"max_restarts": 3} | chance.choice([{}, {}, {"min": 1}])
    keys = {"workers": workers, "checkpoint": {"every_steps": chance.choice([0, 1, 2, 5])}}
    try:
        outcome = check(backends[backend], folder / str(seed), plan, sittings, **keys)
    except Exception as error:
        return f"seed {seed} on {backend}, {sittings}, {keys}, {plan}: {error!r}"
    shutil.rmtree(folder / str(seed))
    return outcome


def check_seeds(backends, folder, seeds):
    with concurrent.futures.ThreadPoolExecutor(2 * len(os.sched_getaffinity(0))) as pool:
        outcomes = []
        for outcome in pool.map(lambda seed: check_seed(backends, folder, seed), seeds):
            outcomes.append(outcome)
            if outcome not in ("equal", "refused"):
                print(outcome, flush=True)
    print(f"{outcomes.count('equal')} equal and {outcomes.count('refused')} refused")
    assert set(outcomes) <= {"equal", "refused"}
    assert outcomes.count("equal") > 0.8 * len(outcomes)


def after_epoch_0(*changes):
    return {"between_epochs": [(0, change, 0) for change in changes]}


# Each runs on two trainers, one of which is replaced, and then resumes on one.
KNOWN_TRAPS = {
    "any_order_of_registration": {"layers": ["BatchNorm", "Plain", "Tied"], "any_order": True},
    "cast_and_back": after_epoch_0("cast_and_back"),
    "new_types_and_tensors": after_epoch_0("cast", "add_buffer", "change_setting"),
    "new_names": after_epoch_0("prune", "add_parameter", "replace_head", "tie"),
    "assignment_to_grad_data": {"in_body": ["assign_grad"]},
    "buffers_shaped_by_the_first_pass": {"layers": ["Observer", "LateBuffer"]},
    "parameters_written_by_forward": {
        "layers": ["Teacher", "TeacherThroughData", "TeacherByAssignment", "RenormedEmbedding"]
    },
    "unsaved_buffers": {"layers": ["UnsavedProjection", "UnsavedMean", "GrowingCache"]},
    "backward_in_the_loss": {"in_loss": ["backward", "gan"], "weight": "tensor"},
    "hooks": {"layers": ["ParameterHook", "AccumulationHook", "ActivationHook", "CustomFunction"]},
    "sparse_gradients": {"layers": ["SparseEmbedding"]},
}


@pytest.mark.parametrize("trap", KNOWN_TRAPS)
def test_known_trap(backends, tmp_path, trap):
    plan = Plan(kills=[(5, "body", "other")], **KNOWN_TRAPS[trap])
    assert check(backends["nccl"], tmp_path / "job", plan, [(2, 2), (1, 3)]) == "equal"


def test_module_that_a_joiner_lacks_is_refused(backends, tmp_path):
    plan = Plan(kills=[(5, "body", "other")], **after_epoch_0("add_module"))
    assert check(backends["shared_memory"], tmp_path / "job", plan, [(2, 3)]) == "refused"


def test_a_few_seeds(backends, tmp_path):
    check_seeds(backends, tmp_path, range(36))


@pytest.mark.slow
def test_soak(backends, tmp_path):
    """SEEDS=FIRST:END chooses them."""
    check_seeds(backends, tmp_path, range(*map(int, os.environ.get("SEEDS", "0:2000").split(":"))))
