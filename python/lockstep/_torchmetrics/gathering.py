"""Intercepts a loss function's metrics during an evaluation, and then applies all batches."""

import contextlib
import dataclasses
import functools
import gc
import io
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from .. import _extras, _native, _process
from .._loss import Loss, LossFunction
from . import effect
from .search import PASS_THROUGH, find_metrics

# A batch's effects are this one prediction: their length, and then what torch.save writes.
_PREDICTION = "lockstep.torchmetrics"
_LENGTH_BYTES = 8
_METHODS = ("update", "forward", "reset")


class Gathering:
    """Serves one evaluation. Only the loop's thread uses it."""

    def __init__(self, loss: LossFunction, model: nn.Module) -> None:
        self._loss = loss
        self._found = find_metrics(loss, model)
        self._wrapped = {
            id(part)
            for metric in self._found.metrics.values()
            for part in metric.modules()
            if part is not metric
        }
        self._scratches: dict[str, effect.Scratch] = {}
        self._copier = effect.Copier()
        self._in_batch = self._in_metric = False
        self._missed: dict[int, weakref.ref[Metric]] = {}

    def loss(self, batch: object) -> Any:  # noqa: ANN401
        """Calls the loss function, and adds its effects on the metrics to the predictions."""
        self._in_batch = True
        try:
            result = self._loss(batch)
            effects = {name: self._effect_on(name) for name in self._scratches}
        finally:
            for scratch in reversed(self._scratches.values()):
                scratch.restore()
            self._scratches, self._copier, self._in_batch = {}, effect.Copier(), False
        if not effects or not isinstance(result, Tensor | Loss):
            return result
        loss = Loss(result) if isinstance(result, Tensor) else result
        predictions = {**loss.predictions, _PREDICTION: _encode(effects)}
        return dataclasses.replace(loss, predictions=predictions)

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, metric in self._found.metrics.items():
                calls = {method: self._interceptor(name, metric, method) for method in _METHODS}
                stack.enter_context(_replaced(metric, calls))
            # A collection would form its compute groups from whichever batch comes first here.
            ungrouped = {"_enable_compute_groups": False, "_groups_checked": False, "_groups": {}}
            for collection in self._found.collections:
                stack.enter_context(_replaced(collection, ungrouped))
            stack.enter_context(self._noting_missed_updates())
            yield

    def apply(self, predictions: dict[str, Tensor]) -> dict[str, tuple[Metric, bool]]:
        """Takes the effects out of `predictions`, and applies them.

        Returns each metric that they concern, and whether it holds earlier updates too.
        """
        if _PREDICTION not in predictions:
            return {}
        _extras.warn_if_untested("torchmetrics")
        device = _process.device()
        applied: dict[str, tuple[Metric, bool]] = {}
        with (
            _process.long_task("updating torchmetrics objects"),
            torch.no_grad(),
            torch.random.fork_rng([] if device.type == "cpu" else [device]),
        ):
            # A BootStrapper draws samples, which must not depend on where evaluate() was called.
            torch.default_generator.manual_seed(0)
            for effects in _decode(predictions.pop(_PREDICTION), device):
                for name, batch_effect in effects.items():
                    if name not in applied:
                        applied[name] = self._take(name, was_reset=batch_effect["reset"])
                    effect.apply(batch_effect, applied[name][0])
        return applied

    def missed(self) -> list[str]:
        """Returns the classes of the lasting metrics that were updated but not intercepted."""
        if self._missed:
            gc.collect()  # A metric refers to itself, so it is not freed when its batch ends.
        alive = (reference() for reference in self._missed.values())
        return sorted({type(metric).__name__ for metric in alive if metric is not None})

    def _take(self, name: str, *, was_reset: bool) -> tuple[Metric, bool]:
        if (metric := self._found.metrics.get(name)) is None:
            _native.refuse(
                f"another trainer's evaluation has updated the metric `{name}`, which this trainer "
                "lacks; make the metric before evaluate(), on every trainer"
            )
        parts = [part for part in metric.modules() if isinstance(part, Metric)]
        # The members of a compute group share their states, but each is now updated by itself.
        for part in parts:
            for key, state in part._copy_state_dict().items():
                setattr(part, key, state)
        return metric, not was_reset and any(part._update_count for part in parts)

    def _effect_on(self, name: str) -> effect.Effect:
        try:
            return self._scratches[name].effect()
        except effect.UnsendableError as error:
            _native.refuse(
                f"the metric `{name}` is updated with a {error}, which cannot be sent to the other "
                "trainers; give it tensors, numbers and strings, in lists, tuples and dicts"
            )

    def _interceptor(self, name: str, metric: Metric, method: str) -> Callable[..., Any]:
        original: Callable[..., Any] = getattr(metric, method)

        @functools.wraps(original)
        def intercept(*args: object, **kwargs: object) -> Any:  # noqa: ANN401
            if self._in_metric or not self._in_batch:
                return original(*args, **kwargs)
            self._in_metric = True
            try:
                if name not in self._scratches:
                    is_shared = id(metric) in self._wrapped
                    self._scratches[name] = effect.Scratch(
                        metric, self._copier, is_shared=is_shared
                    )
                self._scratches[name].record(method, args, kwargs)
                return original(*args, **kwargs)
            finally:
                self._in_metric = False

        # A compiled model may update a metric in its forward pass.
        return torch.compiler.disable(intercept) if "torch._dynamo" in sys.modules else intercept

    @contextlib.contextmanager
    def _noting_missed_updates(self) -> Iterator[None]:
        """Notices the updates of metrics that the search has not found, as each counts its own."""
        original = Metric.__setattr__

        def set_attribute(metric: Metric, name: str, value: object) -> None:
            is_update = name == "_update_count" and value and not isinstance(metric, PASS_THROUGH)
            if is_update and self._in_batch and not self._in_metric:
                self._missed[id(metric)] = weakref.ref(metric)
            original(metric, name, value)

        Metric.__setattr__ = set_attribute
        try:
            yield
        finally:
            Metric.__setattr__ = original


@contextlib.contextmanager
def _replaced(target: object, attributes: dict[str, Any]) -> Iterator[None]:
    own = vars(target)
    saved = {key: own[key] for key in attributes if key in own}
    own.update(attributes)
    try:
        yield
    finally:
        for key in attributes:
            del own[key]
        own.update(saved)


def _encode(effects: dict[str, effect.Effect]) -> Tensor:
    file = io.BytesIO()
    torch.save(effects, file)
    length = file.tell().to_bytes(_LENGTH_BYTES, "little")
    return torch.frombuffer(bytearray(length + file.getvalue()), dtype=torch.uint8)


def _decode(joined: Tensor, device: torch.device) -> Iterator[dict[str, effect.Effect]]:
    def place(storage: Any, location: str) -> Any:  # noqa: ANN401
        return storage if location == "cpu" else storage.to(device=device)

    file = io.BytesIO(joined.numpy().tobytes())
    while length := int.from_bytes(file.read(_LENGTH_BYTES), "little"):
        yield torch.load(io.BytesIO(file.read(length)), map_location=place, weights_only=True)
