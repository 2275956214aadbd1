"""Trains the program of plan.json under Lockstep, and suffers its kills.

usage: trainer.py EPOCHS, in a folder where it leaves result.pt.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch

import lockstep

sys.path.insert(0, str(Path(__file__).parents[1]))
from differential.program import STEPS_PER_EPOCH, Plan, Program, Stream

torch.set_default_dtype(torch.float64)
plan = Plan(**json.loads(Path("plan.json").read_text()))
program = Program(plan, lockstep.device())
run = lockstep.Run(
    program.model,
    program.optimizer,
    Stream(program.data, plan.shards) if plan.shards else program.data,
    global_batch=plan.global_batch,
    micro_batch=plan.micro_batch,
    shuffle=False,
    recut=False,
    num_workers=plan.num_workers,
    reproducible=plan.reproducible,
    state=program.state,
)
program.values = run.values
last_step = None


def die_if_planned(step, place):
    for number, (when, where, who) in enumerate(plan.kills):
        if (when, where) != (step, place) or who == ("other" if run.is_leader else "leader"):
            continue
        # The trainers that die together are those that were there before the first death.
        mark = Path(f"killed-{number}")
        if not mark.exists() or (who == "all" and mark not in earlier_marks):
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)


def die_in_next_step(place):
    if last_step is not None and torch.is_grad_enabled():
        die_if_planned(last_step + 1, place)


def as_loss(function, place=None):
    def call(batch):
        value, weight = function(batch)
        die_in_next_step(place)
        return lockstep.Loss(value, weight=weight)

    return call


def features(batch):
    die_in_next_step("forward")
    return program.features(batch)


def update():
    program.update()
    die_in_next_step("update")


loss = as_loss(program.loss, "forward")
critic = (as_loss(program.critic_loss), update)
functions = {"loss": loss, "before": {f"critic{n}": critic for n in range(plan.earlier_passes)}}
if plan.features:
    functions |= {"loss": as_loss(program.global_loss, "global_loss"), "features": features}


@torch.no_grad()
def scramble():
    """Whatever the job does not give this trainer then shows in the result."""
    for tensor in (*program.model.parameters(), *program.model.buffers()):
        if tensor.is_floating_point():
            tensor.add_(0.01)


earlier_marks = set(Path().glob("killed-*"))
for count, epoch in enumerate(run.epochs(int(sys.argv[1]))):
    if count == 0 and not run.is_leader:
        scramble()
    for step in epoch.steps(**functions):
        program.body()
        last_step = step.number
        if "evaluate" in plan.in_body and step.number % 2 == 0:
            run.evaluate(program.data, loss, batch_size=len(program.data))
        if step.number % 4 == 1 and (
            "save" in plan.in_body or ("save_on_leader" in plan.in_body and run.is_leader)
        ):
            run.save()
        die_if_planned(step.number, "body")
    program.after_epoch(epoch.number)
    die_if_planned((epoch.number + 1) * STEPS_PER_EPOCH, "epoch_end")
if run.is_leader:
    torch.save(program.result(), "result.pt")
