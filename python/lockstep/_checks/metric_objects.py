"""Warns of a metric object, such as one of torchmetrics, that the loss function updates.

Such an object sums over ranks only under DDP. Here it sees one trainer's share of the batches. The
exception is a torchmetrics object in an evaluation, which is gathered, and so looks unchanged here.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from .. import _interpreter
from .._loss import LossFunction
from .._nested import leaves
from .reachable_objects import has_methods, reachable, tensor_version

_MAX_LEAVES = 4096
# These change in a torchmetrics wrapper even if the metrics within it are gathered.
_BOOKKEEPING = {"_update_count", "_forward_cache", "_computed"}


class MetricObjectCheck:
    """Compares all reachable metric objects before and after a loss function's first call."""

    def __init__(self, model: nn.Module, warn: Callable[[str], None], reported: set[str]) -> None:
        """`reported` has the variables that a warning has named, and this check adds to it."""
        self._model, self._warn, self._reported = model, warn, reported
        # This has the names of evaluations, and None for training.
        self._checked: set[str | None] = set()

    def wrap_loss(self, loss: LossFunction, evaluation: str | None) -> LossFunction:
        """Checks the first call of the training's loss function, or of a named evaluation's."""
        if evaluation in self._checked:
            return loss

        def checked_loss(batch: object) -> Any:  # noqa: ANN401
            if evaluation in self._checked:
                return loss(batch)
            self._checked.add(evaluation)
            metrics = dict(self._find_metrics(loss))
            before = {name: _accumulated(metric) for name, metric in metrics.items()}
            result = loss(batch)
            for name, metric in metrics.items():
                if name not in self._reported and _accumulated(metric) != before[name]:
                    self._reported.add(name)
                    self._warn(
                        f"the loss function updates `{name}`, which therefore sees only one "
                        "trainer's share of the batches. Return the figure in Loss(metrics=...), "
                        "or update it from the predictions that evaluate() gathers"
                    )
            return result

        return checked_loss

    def _find_metrics(self, loss: LossFunction) -> Iterator[tuple[str, object]]:
        """Yields each outermost object that has `update` and `compute`, with its name."""
        roots = [*_interpreter.user_variables(), ("model", self._model), ("loss", loss)]
        seen: set[int] = set()
        for name, found in reachable(roots):
            is_module = has_methods(found, "named_modules")
            submodules = found.named_modules(prefix=name) if is_module else ()  # type: ignore[attr-defined]
            for path, candidate in ((name, found), *submodules):
                if id(candidate) not in seen and has_methods(candidate, "update", "compute"):
                    seen.update(map(id, _with_submodules(candidate)))
                    yield path, candidate


def _with_submodules(metric: object) -> list[object]:
    return list(metric.modules()) if isinstance(metric, nn.Module) else [metric]


def _accumulated(metric: object) -> list[object]:
    """Returns a value that changes when the metric is updated, without waiting for the device."""
    attributes = [
        value
        for part in _with_submodules(metric)
        for name, value in getattr(part, "__dict__", {}).items()
        if name not in _BOOKKEEPING
    ]
    return [
        (id(leaf), tensor_version(leaf)) if isinstance(leaf, Tensor) else repr(leaf)
        for _, leaf in itertools.islice(leaves(attributes), _MAX_LEAVES)
        if isinstance(leaf, Tensor | int | float)
    ]
