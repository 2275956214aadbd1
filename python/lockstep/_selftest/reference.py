"""Compares what the cnn has learnt with what it learns under plain PyTorch."""

from collections.abc import Sequence

import torch

from . import cnn
from .check import require
from .sandbox import Sandbox, module_command

# Weights are compared by their distance, as a share of the way that training has moved them. The
# ReLUs that rounding tips over cost up to 2%, and a lost micro-batch about 10%.
# The keys say whether the job ran in bfloat16.
_WEIGHT_TOLERANCE = {False: 0.04, True: 0.25}
_LOSS_TOLERANCE = {False: 0.001, True: 0.01}


def compute(sandbox: Sandbox, *, bf16: bool = False) -> cnn.Trained:
    """Returns plain PyTorch's result. The first check that asks writes the data and trains."""
    path = sandbox.folder.parent / ("bf16.pt" if bf16 else "float32.pt")
    if not path.exists():
        cnn.write_data(sandbox.folder)
        flags = ["--device", sandbox.machine.device, "--output", path, *["--bf16"] * bf16]
        sandbox.start(*module_command("cnn", "plain", *flags)).wait()
    trained: cnn.Trained = torch.load(path)
    return trained


def loss_error(losses: Sequence[float], expected: cnn.Trained) -> float:
    """Returns the largest relative error of a step's loss."""
    require(len(losses) == cnn.STEPS, f"{len(losses)} steps were taken, not {cnn.STEPS}")
    return (torch.tensor(losses) / torch.tensor(expected["losses"]) - 1).abs().max().item()


def require_losses(losses: Sequence[float], expected: cnn.Trained, *, bf16: bool = False) -> None:
    error = loss_error(losses, expected)
    require(error <= _LOSS_TOLERANCE[bf16], f"a loss is {error:.2%} off plain PyTorch's")


def compare(trained: cnn.Trained, expected: cnn.Trained, *, bf16: bool = False) -> str:
    """Fails unless the two results agree within rounding, and says how closely they do."""
    require_losses(trained["losses"], expected, bf16=bf16)
    errors = []
    for name, initial in cnn.new_model().state_dict().items():
        # BatchNorm cancels this bias, so only rounding errors move it.
        if name == "convs.0.bias":
            continue
        ours, theirs = trained["weights"][name].double(), expected["weights"][name].double()
        error = ((ours - theirs).norm() / (theirs - initial).norm()).item()
        require(error <= _WEIGHT_TOLERANCE[bf16], f"{name} is {error:.2%} off plain PyTorch's")
        errors.append(error)
    return f"the weights differ from plain PyTorch's by {max(errors):.3%}"
