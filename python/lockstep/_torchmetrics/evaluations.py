"""Runs a Run's evaluations with their metrics gathered, and warns where that cannot be right."""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from .._loop.engine import LoopStatus
from .._loss import LossFunction, Scores


class Evaluations:
    """Only the loop's thread uses it."""

    def __init__(self, model: nn.Module, status: LoopStatus, warn: Callable[[str], None]) -> None:
        self._model, self._status, self._warn = model, status, warn
        # This has the number of steps that had begun when each metric was last filled, by its id.
        self._filled_after: dict[int, int] = {}
        self._warned: set[str] = set()

    def run(self, loss: LossFunction, evaluate: Callable[[LossFunction], Scores]) -> Scores:
        """`evaluate` computes the evaluation with the function that it is given."""
        if "torchmetrics" not in sys.modules:
            return evaluate(loss)
        from .gathering import Gathering

        gathering = Gathering(loss, self._model)
        with gathering.intercepting():
            scores = evaluate(gathering.loss)
        for name, (metric, has_earlier) in gathering.apply(scores.predictions).items():
            if has_earlier and not self._is_same_everywhere(metric):
                self._warn_once(
                    f"the metric `{name}` still holds updates from before this evaluation, which "
                    "other trainers may lack; call its reset() before evaluate()"
                )
            self._filled_after[id(metric)] = self._status.steps_begun
        for kind in gathering.missed():
            self._warn_once(
                f"an evaluation updates a {kind} that Lockstep could not find beforehand, so it "
                "sees only one trainer's share of the batches. Make it before evaluate(), keep it "
                "in the model or in a variable of the loss function, and call it by that name"
            )
        return scores

    def _is_same_everywhere(self, metric: Any) -> bool:  # noqa: ANN401
        """Trainers join only between steps, and get persistent states with the job's state."""
        steps = self._status.steps_begun
        is_persistent = bool(metric._persistent) and all(metric._persistent.values())
        return is_persistent or self._filled_after.get(id(metric), 0) == steps

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._warn(message)
