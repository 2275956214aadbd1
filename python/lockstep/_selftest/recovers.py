"""The part `recovers`: a job must reach its undisturbed result despite each fault."""

import os
import shutil
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from . import cnn, processes, reference
from .check import Findings, Skipped, deadline, require, until
from .sandbox import Job, Sandbox, Spec

# A survivor that takes longer is waiting out some timeout.
_RECOVERY_SECONDS = 20
_REGROUPS = 20
_STEPS_BEFORE_KILL = 40
# A GPU's memory comes in pages of 2 MiB, so the least leak in each regroup exceeds this.
_GROWTH_MIB = 32


class _Trial:
    """A running job to inject faults into. It has no last step, so no fault can come too late."""

    def __init__(
        self, sandbox: Sandbox, make_spec: Callable[..., Spec] = cnn.builtin_job, workers: int = 2
    ) -> None:
        self._sandbox, self._make_spec = sandbox, make_spec
        self._expected = reference.compute(sandbox)
        sandbox.add_workers(workers)
        # When the job is scaled down, the surplus trainer stays as a spare, and can return at once.
        sizes = {"min": 1, "max": 2, "spares": 1, "max_restarts": 1}
        self.job = sandbox.submit(make_spec(10**9, reproducible=True) | {"workers": sizes})
        while self.job.step_on(workers)["step"] < cnn.STEPS:
            pass

    def scale(self, trainers: int) -> None:
        """Starts to scale the job, and returns at once, so the check can watch the regroup."""
        self._sandbox.start("lockstep", "scale", self.job.name, "--max", trainers, unread=True)

    def fail(self, victim: int, survivor: int, number: signal.Signals) -> str:
        """Signals the victim, and requires that the survivor goes on in the same process."""
        began, generation = time.time(), self.job.generation
        os.kill(victim, number)
        with deadline(_RECOVERY_SECONDS, "the survivor's next step"):
            step = self.job.step(
                lambda pids: self.job.generation > generation and victim not in pids
            )
        require(survivor in self.job.pids, "the survivor was replaced")
        return f"the survivor went on after {step['time'] - began:.2f} s"

    def conclude(self) -> str:
        """Stops the job once it has two trainers again, and repeats its steps on one trainer."""
        job, sandbox = self.job, self._sandbox
        job.step_on(2)
        sandbox.lockstep("cancel", job.name)
        end = job.finish("cancelled")
        require(
            not job.events_of("rollback") and not job.events_of("resumed"), "the job lost its state"
        )
        losses = [step["loss"] for step in job.events_of("step")]
        reference.require_losses(losses[: cnn.STEPS], self._expected)
        undisturbed = sandbox.run(self._make_spec(end["step"], reproducible=True)).finish()
        ours, theirs = end["weights_hash"], undisturbed["weights_hash"]
        require(ours == theirs, f"the hash is {ours}, but {theirs} without the fault")
        return f"step {end['step']} has its undisturbed hash"


def join(sandbox: Sandbox) -> Findings:
    trial = _Trial(sandbox, workers=1)
    (first,) = trial.job.pids
    sandbox.add_workers(1)
    trial.job.step_on(2)
    require(first in trial.job.pids, "the first trainer was replaced")
    pause = trial.job.events_of("recovery")[-1]["pause_seconds"]
    yield f"the join paused the job for {pause:.2f} s"
    yield trial.conclude()


def kill(sandbox: Sandbox) -> Findings:
    trial = _Trial(sandbox, cnn.python_job)
    victim, survivor = trial.job.pids
    yield trial.fail(victim, survivor, signal.SIGKILL)
    yield trial.conclude()


def freeze(sandbox: Sandbox) -> Findings:
    """The victim's connections stay open, so only an abort frees the survivor."""
    trial = _Trial(sandbox)
    survivor, victim = trial.job.pids
    yield trial.fail(victim, survivor, signal.SIGSTOP)
    processes.send([victim], signal.SIGCONT)
    yield trial.conclude()


def kill_in_connect(sandbox: Sandbox) -> Findings:
    trial = _Trial(sandbox)
    job, both = trial.job, trial.job.pids
    trial.scale(1)
    job.step_on(1)
    (survivor,) = job.pids
    (victim,) = set(both) - {survivor}
    steps_before = len(job.events_of("step"))
    if sandbox.machine.gpus:
        trial.scale(2)
        with deadline(_RECOVERY_SECONDS, "NCCL's connect"):
            until(lambda: all(is_connecting(sandbox.nccl_log(pid)) for pid in both))
        # The stopped victim stays within the connect until it is killed.
        os.kill(victim, signal.SIGSTOP)
        require(is_connecting(sandbox.nccl_log(victim)), "the connect ended before the kill")
    else:
        # Gloo logs nothing, and connects too quickly to be caught, so the victim stops beforehand.
        os.kill(victim, signal.SIGSTOP)
        trial.scale(2)
    job.next("generation")
    require(victim in job.pids, "the victim had no seat")
    connecting = job.generation
    yield trial.fail(victim, survivor, signal.SIGKILL)
    stepped = {step["generation"] for step in job.events_of("step")[steps_before:]}
    require(connecting not in stepped, "the connect ended before the kill")
    yield trial.conclude()


def snapshots(sandbox: Sandbox) -> Findings:
    """A script for torchrun must end as it does without Lockstep's code in its processes."""
    script = shutil.copy(Path(__file__).with_name("unchanged.py"), sandbox.folder)
    sandbox.add_workers(2)

    def submit(output: str, **keys: object) -> Job:
        command = [sys.executable, str(script), sandbox.machine.device, output]
        return sandbox.submit({"command": command, "workers": {"min": 2, "max_restarts": 1}} | keys)

    submit("plain.pt", recovery="restart").finish()
    (hold := sandbox.folder / "hold").touch()
    job = submit("resumed.pt", snapshots=True)
    # The snapshot is to be from after the first epoch.
    while (snapshot := job.next("snapshot"))["step"] < _STEPS_BEFORE_KILL:
        pass
    yield f"a snapshot took {1000 * snapshot['cost_seconds']:.0f} ms"
    began = time.time()
    os.kill(job.pids[1], signal.SIGKILL)
    with deadline(_RECOVERY_SECONDS, "the restarted script's step"):
        resumed = job.next("resumed")
    yield f"the script went on from step {resumed['step']} after {resumed['time'] - began:.2f} s"
    hold.unlink()
    job.finish()
    ours, theirs = (torch.load(sandbox.folder / f"{name}.pt") for name in ("resumed", "plain"))
    require(all(ours[name].equal(theirs[name]) for name in theirs), "its weights are not DDP's")
    yield "its weights are plain DDP's, bit for bit"


def memory(sandbox: Sandbox) -> Findings:
    """Every regroup connects the same two processes anew, and sends the state."""
    if sandbox.machine.gpus and not shutil.which("nvidia-smi"):
        raise Skipped("it needs nvidia-smi on the PATH")
    trial = _Trial(sandbox)
    job, both = trial.job, set(trial.job.pids)

    def regroup() -> float:
        for trainers in (1, 2):
            trial.scale(trainers)
            job.step_on(trainers)
        require(set(job.pids) == both, "a trainer was replaced")
        return _used_mib(sandbox, job)

    # The first regroups fill caches, and the last group's memory may not be free yet.
    readings = [regroup() for _ in range(3 + _REGROUPS)]
    growth = min(readings[-3:]) - max(readings[:3])
    kind = "GPU" if sandbox.machine.gpus else "resident"
    finding = f"{kind} memory changed by {growth:+.0f} MiB over {_REGROUPS} regroups"
    require(growth <= _GROWTH_MIB, f"{finding}: {[round(mib) for mib in readings]}")
    yield finding
    yield trial.conclude()


def is_connecting(nccl_log: str) -> bool:
    """Returns whether the log shows that its process is within ncclCommInitRank."""
    return nccl_log.rfind("Init START") > nccl_log.rfind("Init COMPLETE")


def _used_mib(sandbox: Sandbox, job: Job) -> float:
    if not sandbox.machine.gpus:
        return sum(int(processes.status(pid)["VmRSS"].split()[0]) for pid in job.pids) / 1024
    # The driver's count includes NCCL's buffers, which PyTorch's allocator knows nothing of.
    flags = ("--query-gpu=memory.used", "--format=csv,noheader,nounits")
    smi = shutil.which("nvidia-smi") or ""
    readings = [
        sandbox.start(smi, f"--id={gpu.uuid}", *flags).wait() for gpu in sandbox.machine.gpus
    ]
    if not all(map(str.isdigit, readings)):
        raise Skipped(f"nvidia-smi gives the used memory as {readings[0]}")
    return sum(map(int, readings))


CHECKS = [join, kill, freeze, kill_in_connect, memory, snapshots]
