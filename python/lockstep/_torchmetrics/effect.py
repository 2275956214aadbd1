"""What one batch does to one metric.

An effect is either the batch's calls, which any metric can repeat, or the states that those calls
gave, which are merged by their reductions. Calls give exactly what one process gets, so states are
sent only where the calls' arguments are large, as with logits or images.
"""

import collections
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

_SMALL_BYTES = 16 << 10
_PLAIN = (bool, int, float, str, type(None))
_CONTAINERS = (list, dict, set, collections.deque, np.ndarray)

# This is a dict of what `torch.load` takes for safe: "reset", and either "calls", or "states" and
# "updates".
Effect = dict[str, Any]


class UnsendableError(Exception):
    """A value is neither a tensor, a number, a string, nor a container of those."""


@dataclasses.dataclass
class Copier:
    """Copies values for sending. A tensor that goes to several metrics is copied only once."""

    _copies: dict[int, tuple[Tensor, Tensor]] = dataclasses.field(default_factory=dict)

    def copy(self, value: Any) -> Any:  # noqa: ANN401
        if type(value) in _PLAIN:
            return value
        if isinstance(value, Tensor) and value.layout is torch.strided:
            known = self._copies.get(id(value))
            # The loss function may have written to the tensor since.
            if known is None or not _is_same(known[1], value):
                plain = value.detach().as_subclass(Tensor).clone()
                known = self._copies[id(value)] = value, plain
            return known[1]
        if type(value) in (list, tuple):
            return type(value)(self.copy(item) for item in value)
        if isinstance(value, dict):
            return {self.copy(key): self.copy(item) for key, item in value.items()}
        raise UnsendableError(type(value).__name__)


class Scratch:
    """Gives a metric empty states for one batch, and records what the batch does to it."""

    def __init__(self, metric: Metric, copier: Copier, *, is_shared: bool) -> None:
        """`is_shared` says that a wrapper around the metric may update it too."""
        self._metric, self._copier = metric, copier
        self._reset = False
        self._calls: list[tuple[str, Any, Any]] = []
        self._unsendable: UnsendableError | None = None
        parts = [part for part in metric.modules() if isinstance(part, Metric)]
        self._mergeable = not is_shared and len(parts) == 1 and _has_mergeable_states(metric)
        self._saved = [(own, dict(own)) for part in parts for own in (vars(part), part._buffers)]
        for part in parts:
            for own, key in _other_attributes(part):
                own[key] = _duplicate(own[key])
            vars(part).update(copy.deepcopy(part._defaults), _update_count=0, _computed=None)

    def record(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if method == "reset":
            self._reset, self._calls, self._unsendable = True, [], None
            return
        try:
            self._calls.append((method, self._copier.copy(args), self._copier.copy(kwargs)))
        except UnsendableError as error:
            self._unsendable = error

    def effect(self) -> Effect:
        """Raises UnsendableError if neither the calls nor the states can be sent."""
        size = float("inf") if self._unsendable else _size(self._calls)
        if size > _SMALL_BYTES and (states := self._states()) is not None and _size(states) < size:
            return {"reset": self._reset, "states": states, "updates": self._metric._update_count}
        if self._unsendable:
            raise self._unsendable
        return {"reset": self._reset, "calls": self._calls}

    def restore(self) -> None:
        for own, saved in self._saved:
            own.clear()
            own.update(saved)

    def _states(self) -> dict[str, Any] | None:
        metric = self._metric
        saved = {id(own): before for own, before in self._saved}
        if not self._mergeable or not all(
            key in saved[id(own)] and _is_same(saved[id(own)][key], own[key])
            for own, key in _other_attributes(metric)
        ):
            return None
        try:
            states: dict[str, Any] = self._copier.copy(metric.metric_state)
        except UnsendableError:
            return None
        for name, state in states.items():
            if type(state) is not type(metric._defaults[name]):
                return None
            if metric._reductions[name] is dim_zero_sum:
                states[name] = _without_zeros(state)
        return states


def apply(effect: Effect, metric: Metric) -> None:
    if effect["reset"]:
        metric.reset()
    for method, args, kwargs in effect.get("calls", ()):
        getattr(metric, method)(*args, **kwargs)
    if "states" not in effect:
        return
    for name, state in effect["states"].items():
        own, reduction = getattr(metric, name), metric._reductions[name]
        if isinstance(own, list):
            own.extend(state)
        elif reduction is dim_zero_sum:
            setattr(metric, name, own + _with_zeros(state))
        else:
            extreme = torch.maximum if reduction is dim_zero_max else torch.minimum
            setattr(metric, name, extreme(own, state))
    metric._update_count += effect["updates"]
    metric._computed = None


# A batch fills few cells of a large confusion matrix, so only those are sent.
def _without_zeros(state: Tensor) -> Tensor | tuple[list[int], Tensor, Tensor]:
    if state.nbytes <= _SMALL_BYTES or 4 * state.count_nonzero() > state.numel():
        return state
    cells = state.flatten().nonzero()[:, 0]
    return list(state.shape), cells, state.flatten()[cells]


def _with_zeros(state: Tensor | tuple[list[int], Tensor, Tensor]) -> Tensor:
    if isinstance(state, Tensor):
        return state
    shape, cells, values = state
    return values.new_zeros(shape).put_(cells, values)


def _has_mergeable_states(metric: Metric) -> bool:
    """Whether updating empty states and merging them is the same as updating the whole states."""
    # Some of the library's own metrics set the flag although their updates only add.
    if metric.full_state_update and not type(metric).__module__.startswith("torchmetrics."):
        return False
    return all(
        reduction in (dim_zero_cat, None)
        if isinstance(default := metric._defaults[name], list)
        else reduction in (dim_zero_max, dim_zero_min)
        or (reduction is dim_zero_sum and not default.any())
        for name, reduction in metric._reductions.items()
    )


class _Bare(Metric):  # type: ignore[misc]
    def update(self) -> None: ...
    def compute(self) -> None: ...


_BASE_ATTRIBUTES = {*vars(_Bare()), "forward", "reset"}


def _other_attributes(metric: Metric) -> list[tuple[dict[str, Any], str]]:
    """Returns the places where an update might keep something outside the declared states."""
    return [
        (own, key)
        for own in (vars(metric), metric._buffers)
        for key, value in own.items()
        if key not in _BASE_ATTRIBUTES
        and key not in metric._defaults
        and isinstance(value, (Tensor, torch.dtype, *_CONTAINERS, *_PLAIN))
    ]


def _duplicate(value: Any) -> Any:  # noqa: ANN401
    """Copies tensors and containers to any depth, but no other object, such as a tokenizer."""
    if isinstance(value, Tensor):
        return value.clone()
    if not isinstance(value, _CONTAINERS):
        return value
    duplicate: Any = copy.copy(value)
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            duplicate[key] = _duplicate(item)
    return duplicate


def _is_same(one: object, other: object) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.dtype == other.dtype and one.device == other.device and torch.equal(one, other)
    if isinstance(one, dict) and isinstance(other, dict):
        return _is_same(list(one.items()), list(other.items()))
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return one is other or (
        type(one) is type(other) and isinstance(one, (set, *_PLAIN)) and one == other
    )


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _size(value: object) -> int:
    return sum(
        leaf.nbytes if isinstance(leaf, Tensor) else len(leaf) if isinstance(leaf, str) else 8
        for leaf in _leaves(value)
    )
