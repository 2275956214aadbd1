"""The part `works`: each kind of job must train to plain PyTorch's result."""

import torch

from . import cnn, reference
from .check import Findings, Skipped, require
from .sandbox import Job, Sandbox, Spec, module_command

_ON_TWO = {"workers": {"min": 2}}
# The loss's relative error stays well below this in float32, and exceeds it in bfloat16.
_BF16_ERROR = 2e-5


def builtin(sandbox: Sandbox) -> Findings:
    """This check needs no collective, so it tells a faulty installation from a fault of NCCL."""
    expected = reference.compute(sandbox)
    yield reference.compare(_trained(sandbox, sandbox.run(cnn.builtin_job())), expected)


def builtin_on_two(sandbox: Sandbox) -> Findings:
    expected = reference.compute(sandbox)
    yield reference.compare(_train_on_two(sandbox, cnn.builtin_job()), expected)


def python_on_two(sandbox: Sandbox) -> Findings:
    expected = reference.compute(sandbox)
    yield reference.compare(_train_on_two(sandbox, cnn.python_job()), expected)


def torchrun_on_two(sandbox: Sandbox) -> Findings:
    expected = reference.compute(sandbox)
    output = sandbox.folder / "ddp.pt"
    command = module_command("cnn", "ddp", "--device", sandbox.machine.device, "--output", output)
    sandbox.add_workers(2)
    sandbox.submit({"command": command} | _ON_TWO).finish()
    yield reference.compare(torch.load(output), expected)


def bf16(sandbox: Sandbox) -> Findings:
    if not all(gpu.has_bf16 for gpu in sandbox.machine.gpus):
        raise Skipped("bfloat16 needs compute capability 8.0")
    expected = reference.compute(sandbox, bf16=True)
    trained = _trained(sandbox, sandbox.run(cnn.python_job(bf16=True)))
    yield reference.compare(trained, expected, bf16=True)
    rounding = reference.loss_error(trained["losses"], reference.compute(sandbox))
    require(rounding > _BF16_ERROR, "the losses are float32's")


def checkpoint(sandbox: Sandbox) -> Findings:
    """A third of the steps runs on each device, from the checkpoint of the third before."""
    expected = reference.compute(sandbox)
    devices = ["cpu", sandbox.machine.device, "cpu"]
    losses: list[float] = []
    for third, device in enumerate(devices, start=1):
        spec = cnn.python_job(cnn.STEPS * third // 3)
        job = sandbox.run(spec | {"name": "moving", "checkpoint": {"dir": "moving"}}, device)
        end = job.finish()
        losses += [step["loss"] for step in job.events_of("step")]
    yield "it moved from " + " to ".join(devices)
    weights = _export(sandbox, end["checkpoint"])
    yield reference.compare({"losses": losses, "weights": weights}, expected)


def _train_on_two(sandbox: Sandbox, spec: Spec) -> cnn.Trained:
    sandbox.add_workers(2)
    return _trained(sandbox, sandbox.submit(spec | _ON_TWO))


def _trained(sandbox: Sandbox, job: Job) -> cnn.Trained:
    weights = _export(sandbox, job.finish()["checkpoint"])
    job.require_undisturbed()
    return {"losses": [step["loss"] for step in job.events_of("step")], "weights": weights}


def _export(sandbox: Sandbox, checkpoint: str) -> cnn.Weights:
    output = sandbox.folder / "model.pt"
    sandbox.lockstep("export", checkpoint, output)
    weights: cnn.Weights = torch.load(output)
    return weights


CHECKS = [builtin, builtin_on_two, python_on_two, torchrun_on_two, bf16, checkpoint]
