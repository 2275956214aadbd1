"""Turns the arguments of `steps()` into the passes that the engine runs in each step."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from .. import _loss, _native, _random, _torch_compile
from .._arguments import to_utf8
from .._checks.script_checks import ScriptChecks
from .._loss import LossFunction
from .loss_scaling import LossScaling

Update: TypeAlias = Callable[[], object]
EarlierPasses: TypeAlias = Mapping[str, tuple[LossFunction, Update]]
FeatureFunction: TypeAlias = Callable[[Any], Tensor | Sequence[Tensor] | Mapping[str, Tensor]]


@dataclasses.dataclass(frozen=True)
class StepFunctions:
    """The arguments of `steps()`, which say what a step computes."""

    loss: LossFunction
    before: EarlierPasses | None
    features: FeatureFunction | None


@dataclasses.dataclass(frozen=True)
class _Pass:
    """Implements `_native.Pass`."""

    loss: Callable[[Any], _native.LossFields]
    scaled: bool
    features: Callable[[Any], list[Tensor]] | None = None
    update: Update | None = None
    name: str = ""


class PassBuilder:
    """Wraps the user's functions in all that a Run adds to them."""

    def __init__(
        self, checks: ScriptChecks, scaling: LossScaling, *, overlaps_reduction: bool
    ) -> None:
        """`overlaps_reduction` says whether gradients are reduced during the backward pass."""
        self._checks, self._scaling = checks, scaling
        self._overlaps_reduction = overlaps_reduction

    def build(self, functions: StepFunctions) -> list[_native.Pass]:
        before = _checked({} if functions.before is None else functions.before)
        features = None if functions.features is None else _Features()
        reused = bool(before or features)
        in_order = [loss for loss, _ in before.values()] + [functions.features or functions.loss]
        wrapped = [self._on_micro_batch(function, reused=reused) for function in in_order]
        if features:
            wrapped.append(lambda gathered: functions.loss(features.rebuild(gathered)))
        wrapped = self._checks.shared_variables.wrap(wrapped)

        passes: list[_native.Pass] = [
            dataclasses.replace(
                self._pass(loss), update=self._for_engine(name, update), name=to_utf8(name)
            )
            for loss, (name, (_, update)) in zip(wrapped, before.items(), strict=False)
        ]
        last = self._pass(wrapped[-1])
        if features:
            last = dataclasses.replace(last, features=functools.partial(features.of, wrapped[-2]))
        return [*passes, last]

    def _on_micro_batch(self, function: Callable[[Any], Any], *, reused: bool) -> LossFunction:
        function = self._checks.wrap_loss(function)
        if self._overlaps_reduction:
            function = _torch_compile.graphs_split_by_bucket()(function)
        # A function may change its batch, as `batch.pop("labels")` does.
        return (lambda batch: function(copy.deepcopy(batch))) if reused else function

    def _pass(self, loss: LossFunction) -> _Pass:
        if not self._scaling.is_enabled:
            return _Pass(_loss.for_engine(loss), scaled=False)
        unscaled = self._scaling.refusing_scaled_results(loss)
        return _Pass(_loss.for_engine(unscaled, self._scaling.scale), scaled=True)

    def _for_engine(self, name: str, update: Update) -> Update:
        def call() -> None:
            _random.seed_from_torch()
            update()
            self._scaling.after_update(name)

        return call


def _checked(before: EarlierPasses) -> EarlierPasses:
    def is_pass(pair: object) -> bool:
        return isinstance(pair, tuple | list) and len(pair) == 2 and all(map(callable, pair))

    if not isinstance(before, Mapping) or not all(map(is_pass, before.values())):
        _native.refuse(
            "`before` must be a dict from a name to a loss function and the function that applies "
            'its gradient, as in before={"critic": (critic_loss, critic_optimizer.step)}'
        )
    for name in before:
        if not isinstance(name, str) or name in ("", "loss", "samples"):
            _native.refuse(f"a pass cannot be called {name!r}; rename it")
    return before


class _Features:
    """Flattens a micro-batch's features for the engine, and gives the step's the same form."""

    def __init__(self) -> None:
        self.rebuild: Callable[[list[Tensor]], object] = tuple

    def of(self, function: Callable[[Any], object], batch: object) -> list[Tensor]:
        _random.seed_from_torch()
        features = function(batch)
        if isinstance(features, Mapping):
            names = sorted(features)
            flat = [features[name] for name in names]
            self.rebuild = lambda tensors: dict(zip(names, tensors, strict=True))
        elif isinstance(features, tuple | list):
            flat = list(features)
            self.rebuild = getattr(features, "_make", type(features))
        else:
            flat = [features]
            self.rebuild = lambda tensors: tensors[0]
        if not flat or not all(isinstance(each, Tensor) for each in flat):
            given = ", ".join(type(each).__name__ for each in flat) or "nothing"
            _native.refuse(f"`features` gave {given}; give a tensor, or a tuple or dict of tensors")
        return flat
