"""Finds out whether the body in which a loop ended has applied its step."""

import itertools

import torch

from .loss_scaling import LossScaling

# Reading every parameter's version would slow a short step down noticeably.
_WATCHED_PARAMETERS = 4


class UpdateDetector:
    """Watches the optimizers' `step` and a few parameters for signs of an update.

    The last step of a loop may not have been applied: a `break` may come before the update, and
    zip() takes a step whose body then never runs. Only the loop's thread calls the detector.
    """

    def __init__(self, model: torch.nn.Module, scaling: LossScaling) -> None:
        self._model, self._scaling = model, scaling
        self._watched: list[torch.Tensor] = []
        self._versions: list[int] = []
        self._optimizer_stepped = False
        # A scaler applies a step that has overflowed by update() alone, which renews its records.
        self._scaler_records: object = None
        self._previous_body_updated = True
        # The first body has no previous one to go by, so its parameters' sums are compared too.
        self._first_sums: list[torch.Tensor] = []

    def watch_if_optimizer(self, candidate: object) -> None:
        # A wrapper that derives from Optimizer may never have set up the hooks.
        if isinstance(candidate, torch.optim.Optimizer) and hasattr(
            candidate, "_optimizer_step_post_hooks"
        ):
            candidate.register_step_post_hook(self._on_optimizer_step)

    def begin_body(self) -> None:
        if not self._watched:
            trained = (each for each in self._model.parameters() if each.grad is not None)
            self._watched = list(itertools.islice(trained, _WATCHED_PARAMETERS))
            self._first_sums = self._sums()
        self._optimizer_stepped = False
        self._scaler_records = self._scaling.records
        self._versions = [each._version for each in self._watched]

    def end_body(self) -> None:
        self._previous_body_updated, self._first_sums = self._saw_update(), []

    def was_applied(self) -> bool:
        """Returns whether the open body's step counts.

        If the previous body showed no update either, the loop updates in a way that leaves no
        sign, such as through `.data`, and the step counts.
        """
        if self._saw_update() or not self._previous_body_updated:
            return True
        return not all(map(torch.equal, self._first_sums, self._sums()))

    def _on_optimizer_step(self, *_: object) -> None:
        self._optimizer_stepped = True

    def _sums(self) -> list[torch.Tensor]:
        return [each.detach().sum() for each in self._watched]

    def _saw_update(self) -> bool:
        if self._optimizer_stepped or self._scaling.records is not self._scaler_records:
            return True
        return self._versions != [each._version for each in self._watched]
