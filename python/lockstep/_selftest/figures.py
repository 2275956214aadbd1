"""The part `figures`: measures a step, a regroup, a state transfer and a save."""

import itertools
import json
import os
import signal
import statistics
import time
from pathlib import Path

from . import processes
from .check import Figure, Findings, require, until
from .sandbox import Job, Sandbox, Spec, module_command

_SAVE_INTERVAL = 30


def resnet50(sandbox: Sandbox) -> Findings:
    return _compare_with_plain_pytorch(sandbox, "resnet50")


def gpt2(sandbox: Sandbox) -> Findings:
    return _compare_with_plain_pytorch(sandbox, "gpt2")


def resnet50_on_two(sandbox: Sandbox) -> Findings:
    return _compare_with_ddp(sandbox, "resnet50")


def gpt2_on_two(sandbox: Sandbox) -> Findings:
    return _compare_with_ddp(sandbox, "gpt2")


def regroup(sandbox: Sandbox) -> Findings:
    yield f"GPT-2 {sandbox.machine.placement(2)}"
    sandbox.add_workers(2)
    job = sandbox.submit(_job("gpt2", 2) | {"workers": {"min": 1, "max": 2, "max_restarts": 1}})
    for _ in range(5):
        job.step_on(2)
    victim, survivor = job.pids
    killed = time.time()
    os.kill(victim, signal.SIGKILL)
    step = job.step(lambda pids: victim not in pids)
    yield Figure("kill to next step", step["time"] - killed, "s", target=1)
    job.step_on(2)
    require(survivor in job.pids, "the survivor was replaced")
    join = job.events_of("recovery")[-1]
    yield Figure("pause for the join", join["pause_seconds"], "s")
    yield Figure("state transfer", join["transfer_seconds"], "s")
    yield Figure("state size", join["transfer_bytes"] / 1e6, "MB")


def save(sandbox: Sandbox) -> Findings:
    yield f"GPT-2 {sandbox.machine.placement(1)}"
    job = sandbox.run(_job("gpt2", 1) | {"checkpoint": {"every_steps": _SAVE_INTERVAL}})
    checkpoint = job.next("checkpoint")
    number = checkpoint["step"]
    size = sum(path.stat().st_size for path in Path(checkpoint["path"]).glob("*.safetensors"))
    while job.next("step")["step"] < number + 2:
        pass
    job.require_undisturbed()
    times = [step["time"] for step in job.events_of("step")]
    usual = statistics.median(b - a for a, b in itertools.pairwise(times[:number]))
    # The window of three steps holds the copy, even if a GPU makes it asynchronously.
    before, saved, _, after = times[number - 2 : number + 2]
    yield Figure("pause for the save", max(0, after - before - 3 * usual), "s")
    yield Figure("step to commit", checkpoint["time"] - saved, "s")
    yield Figure("checkpoint size", size / 1e6, "MB")


def _job(model: str, trainers: int, *flags: str) -> Spec:
    command = module_command("benchmark", "run", model, "--trainers", trainers, *flags)
    return {"command": command, "recovery": "in_place", "workers": {"min": trainers}}


def _times(job: Job) -> dict[str, float]:
    times: dict[str, float] = job.next("metrics")["values"]
    job.require_undisturbed()
    return times


def _describe_setup(sandbox: Sandbox, trainers: int, times: dict[str, float]) -> str:
    precision = "bfloat16" if times["bf16"] else "float32"
    batch = f"{trainers} x {times['micro_batch']:.0f} samples"
    return f"{batch} in {precision} {sandbox.machine.placement(trainers)}"


def _compare_with_plain_pytorch(sandbox: Sandbox, model: str) -> Findings:
    times = _times(sandbox.run(_job(model, 1, "--timed")))
    yield _describe_setup(sandbox, 1, times)
    yield Figure("Lockstep", times["lockstep"], "ms")
    yield Figure("plain PyTorch", times["plain"], "ms")
    yield Figure("Lockstep / plain PyTorch", times["lockstep"] / times["plain"], "x", target=1.02)


def _compare_with_ddp(sandbox: Sandbox, model: str) -> Findings:
    sandbox.add_workers(2)
    job = sandbox.submit(_job(model, 2, "--timed"))
    times = _times(job)
    yield _describe_setup(sandbox, 2, times)
    yield Figure("Lockstep", times["lockstep"], "ms")
    sandbox.lockstep("cancel", job.name, "--now")
    until(lambda: not any(map(processes.is_alive, job.pids)))

    # On the same workers, DDP's ranks get the same devices, cores and variables.
    output = sandbox.folder / "ddp.json"
    flags = ("--device", sandbox.machine.device, "--output", output)
    command = module_command("benchmark", "ddp", model, *flags)
    sandbox.submit({"command": command, "workers": {"min": 2}}).finish()
    ddp = json.loads(output.read_text())
    yield Figure("stock DDP", ddp["stock"], "ms")
    yield Figure("tuned DDP", ddp["tuned"], "ms")
    yield Figure("Lockstep / tuned DDP", times["lockstep"] / ddp["tuned"], "x", target=1)


CHECKS = [resnet50, gpt2, regroup, save, resnet50_on_two, gpt2_on_two]
