"""Tells whether the body in which a loop ended has applied its step."""

import itertools

import torch

# Reading every parameter's version would show in a short step.
_PARAMETERS_WATCHED = 4


class UpdateWatch:
    """A `break` may come before the update, and zip() takes a step whose body then never runs."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._watched: list[torch.Tensor] = []
        self._versions: list[int] = []
        self._has_stepped = False
        self._expects_update = True
        # The first body has none before it to go by, so its parameters are summed up too.
        self._first_sums: list[torch.Tensor] = []

    def follow(self, optimizer: object) -> None:
        # A wrapper that derives from Optimizer may never have set up the hooks.
        if isinstance(optimizer, torch.optim.Optimizer) and hasattr(
            optimizer, "_optimizer_step_post_hooks"
        ):
            optimizer.register_step_post_hook(self._on_step)

    def _on_step(self, *_: object) -> None:
        self._has_stepped = True

    def begin_body(self) -> None:
        if not self._watched:
            trained = (each for each in self._model.parameters() if each.grad is not None)
            self._watched = list(itertools.islice(trained, _PARAMETERS_WATCHED))
            self._first_sums = self._sums()
        self._has_stepped = False
        self._versions = [each._version for each in self._watched]

    def end_body(self) -> None:
        self._expects_update, self._first_sums = self._saw_update(), []

    def applied(self) -> bool:
        """If the last whole body showed no update either, its absence is no evidence."""
        if self._saw_update() or not self._expects_update:
            return True
        return not all(map(torch.equal, self._first_sums, self._sums()))

    def _sums(self) -> list[torch.Tensor]:
        return [each.detach().sum() for each in self._watched]

    def _saw_update(self) -> bool:
        return self._has_stepped or self._versions != [each._version for each in self._watched]
