"""Runs a plan both ways and compares the results."""

import dataclasses
import json
import threading
from pathlib import Path

import torch
from harness import scripts

from . import reference
from .program import Plan

TRAINER = Path(__file__).with_name("trainer.py")
# The reference changes the default type and the seed.
one_reference_at_a_time = threading.Lock()


def check(folder, plan, jobs, **keys):
    """Returns "equal" or "refused". `keys` are as for scripts.run().

    Each of `jobs` is a number of trainers and of epochs, and resumes from the job before it.
    """
    folder.mkdir()
    (folder / "plan.json").write_text(json.dumps(dataclasses.asdict(plan)))
    for trainers, epochs in jobs:
        events = scripts.run(folder, trainers, TRAINER, epochs, **keys)
        error = events.finished.get("error", "")
        if any(refusal in error for refusal in plan.refusals):
            return "refused"
        if "have no weight" in error:
            with one_reference_at_a_time:
                assert reference.lacks_weight(plan), error
            return "refused"
        assert events.finished["state"] == "succeeded", error
        # Going back would hide a fault of ours.
        assert not [text for text in events.values("warning", "message") if "differed" in text]
    assert "step_in_loss" not in plan.in_loss
    with one_reference_at_a_time:
        expected = reference.train(plan)
    in_float32 = "Float32" in plan.layers or any("cast" in row[1] for row in plan.between_epochs)
    tolerance = 1e-4 if in_float32 else 1e-8
    result = torch.load(folder / "result.pt", map_location="cpu")
    torch.testing.assert_close(result, expected, atol=tolerance, rtol=tolerance)
    return "equal"


def after_epoch_0(*changes):
    return {"between_epochs": [(0, change, 0) for change in changes]}


KNOWN_TRAPS = {
    "any_order_of_registration": {"layers": ["BatchNorm", "Plain", "Tied"], "any_order": True},
    "cast_and_back": after_epoch_0("cast_and_back"),
    "new_types_and_tensors": after_epoch_0("cast", "add_buffer", "change_setting"),
    "new_names": after_epoch_0("prune", "add_parameter", "replace_head", "tie"),
    "parameter_set_to_none": {"in_loss": ["gan"], **after_epoch_0("drop_bias")},
    "assignment_to_grad_data": {"in_body": ["assign_grad"]},
    "buffers_shaped_by_the_first_pass": {"layers": ["Observer", "LateBuffer"]},
    "parameters_written_by_forward": {
        "layers": ["Teacher", "TeacherThroughData", "TeacherByAssignment", "RenormedEmbedding"]
    },
    "unsaved_buffers": {"layers": ["UnsavedProjection", "UnsavedMean", "GrowingCache"]},
    "backward_in_the_loss": {"in_loss": ["backward", "gan"], "weight": "tensor"},
    "hooks": {"layers": ["ParameterHook", "AccumulationHook", "ActivationHook", "CustomFunction"]},
    "sparse_gradients": {"layers": ["SparseEmbedding"]},
    "loss_between_two_passes": {
        "layers": ["BatchNorm"],
        "earlier_passes": 2,
        "scaler": True,
        "kills": [(2, "update", "leader"), (5, "forward", "other")],
    },
    "uneven_lanes": {
        "layers": ["BatchNorm"],
        "shards": [0, 5, 6, 0, 7, 0],
        "num_workers": 1,
        "earlier_passes": 1,
        "features": True,
        "kills": [(2, "forward", "leader"), (5, "update", "other")],
    },
    "features_of_the_whole_step": {
        "layers": ["BatchNorm", "SpectralNorm", "Gated"],
        "features": True,
        "missing_samples": 2,
        "kills": [(2, "forward", "leader"), (5, "global_loss", "other")],
    },
}


def check_trap(folder, trap, **keys):
    """Runs the trap on two trainers, one of which is replaced, and then resumes on one."""
    plan = Plan(**{"kills": [(5, "body", "other")]} | KNOWN_TRAPS[trap])
    assert check(folder, plan, [(2, 2), (1, 3)], **keys) == "equal"
