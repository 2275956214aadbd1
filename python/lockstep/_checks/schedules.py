"""Brings a scheduler with new settings to the point that a checkpoint's scheduler had reached.

Most of PyTorch's schedulers compute each rate from the one before, so new settings alone would not
give the new schedule: a cosine that has reached 0 would stay there. The scheduler is therefore put
back to where the script had it before the loop, and stepped forward.
"""

import copy
import warnings
from typing import Any

from torch.optim import lr_scheduler

from .. import _native


def drives(scheduler: object, groups: list[dict[str, Any]]) -> bool:
    """Returns whether the object schedules these groups, maybe through Accelerate's wrapper."""
    return getattr(getattr(scheduler, "optimizer", None), "param_groups", None) is groups


def note_rates(scheduler: Any) -> None:  # noqa: ANN401
    """Makes `get_last_lr` give the rates that the groups have now."""
    if hasattr(scheduler, "_last_lr"):
        scheduler._last_lr = [copy.copy(group["lr"]) for group in scheduler.optimizer.param_groups]


def can_replay(scheduler: object) -> bool:
    """Returns whether the scheduler's state follows from the number of its steps alone."""
    return (
        isinstance(scheduler, lr_scheduler.LRScheduler)
        and not isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
        and type(scheduler).step.__module__ == lr_scheduler.__name__
    )


def position(scheduler: Any) -> int:  # noqa: ANN401
    """Returns how often the scheduler has been stepped."""
    if isinstance(scheduler, lr_scheduler.ChainedScheduler):
        return position(scheduler._schedulers[0])
    return int(scheduler.last_epoch)


def follows_functions(scheduler: object) -> bool:
    """Returns whether the present rates come from functions, whose changes no state can show."""
    if not isinstance(scheduler, lr_scheduler.LambdaLR):
        return False
    return scheduler.get_last_lr() == [group["lr"] for group in scheduler.optimizer.param_groups]


def replay(name: str, scheduler: Any, initial_state: dict[str, Any], target: int) -> None:  # noqa: ANN401
    """Steps from `initial_state` to the position `target`. The rates must be the initial ones."""
    scheduler.load_state_dict(initial_state)
    if type(scheduler) is lr_scheduler.LambdaLR and not any(initial_state["lr_lambdas"]):
        # Plain functions of the position need none of the steps before the last.
        skipped = max(0, target - 1 - position(scheduler))
        scheduler.last_epoch += skipped
        scheduler._step_count += skipped
    try:
        # PyTorch warns of a scheduler that is stepped before its optimizer.
        with warnings.catch_warnings(action="ignore"):
            for _ in range(position(scheduler), target):
                scheduler.step()
    except ValueError as error:
        _native.refuse(f"{name} cannot reach the checkpoint's position of {target} steps: {error}")
