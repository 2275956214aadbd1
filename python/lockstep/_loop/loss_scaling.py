"""fp16 training: scales the loss with the Run's GradScaler, and checks how the loop uses it.

The whole gradient is the same on all trainers, so their scalers see the same overflows, and stay
equal as any other part of the state does.
"""

import gc
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _interpreter, _native
from .._loss import Loss, LossFunction


class LossScaling:
    """Does nothing unless an enabled GradScaler is registered. Only the loop's thread calls it."""

    def __init__(self, registered: Mapping[str, object], in_loop: Callable[[], bool]) -> None:
        self._registered, self._in_loop = registered, in_loop
        self._scaler: Any = None

    @property
    def is_enabled(self) -> bool:
        return self._scaler is not None

    @property
    def records(self) -> Mapping[int, object] | None:
        """What the scaler has found since its last update(), by the id of each optimizer."""
        return self._scaler._per_optimizer_states if self.is_enabled else None

    def before_loop(self) -> None:
        scalers = [each for each in self._registered.values() if _is_enabled_scaler(each)]
        if len(scalers) > 1:
            _native.refuse("several GradScalers are registered; use one for all optimizers")
        if not scalers:
            _refuse_unregistered_scaler()
            return
        self._scaler = scalers[0]
        for thing in self._registered.values():
            if hasattr(thing, "_optimizer_step_pre_hooks"):
                thing.register_step_pre_hook(self._check_unscaled)  # type: ignore[attr-defined]

    def scale(self, loss: Tensor) -> Tensor:
        scaled: Tensor = self._scaler.scale(loss)
        return scaled

    def refusing_scaled_results(self, loss: LossFunction) -> LossFunction:
        """Wraps a loss function so that its result cannot be scaled twice."""

        def call(batch: object) -> Tensor | Loss:
            scaled: list[object] = []
            scale = self._scaler.scale

            def watched_scale(outputs: object) -> object:
                scaled.append(scale(outputs))
                return scaled[-1]

            self._scaler.scale = watched_scale
            try:
                result = loss(batch)
            finally:
                del self._scaler.scale
            if any(getattr(result, "value", result) is each for each in scaled):
                _native.refuse("the loss function gave scaler.scale(loss); give the loss itself")
            return result

        return call

    def after_update(self, name: str) -> None:
        # What the scaler has found is in no state_dict, so a joiner could not act on it.
        if self.records:
            _native.refuse(f"the update of the pass {name!r} must end with scaler.update()")

    def _check_unscaled(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._in_loop() and id(optimizer) not in (self.records or ()):
            _native.refuse(
                "the gradients are scaled, but optimizer.step() was called directly; "
                "call scaler.step(optimizer), and then scaler.update()"
            )


def _is_enabled_scaler(thing: object) -> bool:
    return isinstance(thing, torch.amp.GradScaler) and thing.is_enabled()


def _refuse_unregistered_scaler() -> None:
    def exists() -> bool:
        classes = (torch.amp.GradScaler, *torch.amp.GradScaler.__subclasses__())
        return any(map(_is_enabled_scaler, _interpreter.instances_of(*classes)))

    if exists():
        gc.collect()  # The scaler may be left from an earlier Run.
        if exists():
            _native.refuse(
                "a GradScaler is not part of the state, so the loss would not be scaled; "
                'pass state={"scaler": scaler}'
            )
