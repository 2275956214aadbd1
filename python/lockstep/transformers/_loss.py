"""Computes one micro-batch with Trainer's own methods, and adds up the figures beside its loss."""

import collections
import copy
import math
from collections.abc import Callable
from typing import Any, Literal

import torch
import transformers
from torch import Tensor

from .. import Loss, Step

_FLOPS, _INPUT_TOKENS, _TRL_TOKENS = "flops_per_item", "inputs_per_item", "tokens_per_item"
# TRL keeps a running total under this name, and a mean for each batch under every other.
_TRL_TOTAL = "num_tokens"


def trl_metrics(trainer: transformers.Trainer, mode: str) -> dict[str, list[float]]:
    """Returns the lists in which TRL's trainers collect figures for their next log entry."""
    metrics = getattr(trainer, "_metrics", None)
    lists = metrics.get(mode) if isinstance(metrics, dict) else None
    return lists if isinstance(lists, collections.defaultdict) else {}


def take_new_trl_metrics(lists: dict[str, list[float]], before: dict[str, int]) -> dict[str, float]:
    """Removes what one batch has added to lists of the lengths `before`, and returns the means."""
    means = {}
    for name, values in list(lists.items()):
        start = before.get(name, 0)
        if name != _TRL_TOTAL and (added := values[start:]):
            means[name] = sum(added) / len(added)
            del values[start:]
        if not values:
            del lists[name]
    return means


def _overrides_training_step(trainer: transformers.Trainer) -> bool:
    # All that TRL's trainers add is a context for offloading.
    offloads = getattr(trainer.args, "activation_offloading", False)
    return any(
        "training_step" in vars(kind) and (offloads or not kind.__module__.startswith("trl."))
        for kind in type(trainer).__mro__
        if kind is not transformers.Trainer
    )


class _WatchedCount(Tensor):
    """A number of items that notes whether anything is computed from it."""

    is_used = False

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: object, args: object = (), kwargs: object = None
    ) -> object:
        cls.is_used |= func.__name__ not in ("__get__", "to", "detach")
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]


class MicroBatchLoss:
    """The Run's loss function. It leaves Trainer's counters to `complete`, which sees whole steps.

    Trainer has each micro-batch's summed loss divided by the labelled items of the whole step. No
    trainer knows those beforehand, so here a micro-batch is divided by its own, which are then its
    weight. The result is the same.

    Many models take that number and ignore it, as most classifiers do. Trainer then adds up the
    micro-batches' means, and so does this class, so that a script's tuned settings still hold.
    """

    def __init__(self, trainer: transformers.Trainer, model: torch.nn.Module, size: int) -> None:
        """`model` is the trainer's, perhaps compiled, and `size` is that of a micro-batch."""
        self._trainer, self._model, self._size = trainer, model, size
        self._runs_backward = _overrides_training_step(trainer)
        self._combination: Literal["per item", "sum", "mean"] | None = None
        # The Run takes the mean over the micro-batches, so Trainer must not divide by their number.
        trainer.current_gradient_accumulation_steps = 1
        trainer.accelerator.gradient_accumulation_steps = 1

    def __call__(self, batch: tuple[Any, int]) -> Loss:
        trainer, (inputs, samples) = self._trainer, batch
        items = trainer._get_num_items_in_batch([inputs], trainer.args.device)
        totals = {_FLOPS: float(trainer.floating_point_ops(inputs))}
        if trainer.args.include_num_input_tokens_seen != "no":
            totals[_INPUT_TOKENS] = self._count_input_tokens(inputs)
        lists = trl_metrics(trainer, "train")
        lengths = {name: len(values) for name, values in lists.items()}
        tokens_before = getattr(trainer, "_total_train_tokens", None)

        divisor = None if items is None else _at_least_one(items)
        # The first call is the warm-up, whose effects the Run discards.
        self._combination = self._combination or self._find_combination(inputs, divisor)
        value = self._compute(inputs, divisor)
        weight = items if self._combination == "per item" else samples

        if tokens_before is not None:
            totals[_TRL_TOKENS] = trainer._total_train_tokens - tokens_before
            trainer._total_train_tokens = tokens_before
        # A Run gives weighted means, from which `complete` gets the sums back.
        means = {name: total / _at_least_one(weight) for name, total in totals.items()}
        return Loss(value, weight=weight, metrics=means | take_new_trl_metrics(lists, lengths))

    def _find_combination(
        self, inputs: object, items: Tensor | None
    ) -> Literal["per item", "sum", "mean"]:
        """Finds out how Trainer's own loop would combine the losses of a step's micro-batches."""
        trainer = self._trainer
        is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
        if is_scaled is None:
            is_scaled = items is not None or trainer.compute_loss_func is not None
        if not is_scaled:
            return "mean"
        _WatchedCount.is_used = False
        if items is not None:
            watched = torch.as_tensor(items).as_subclass(_WatchedCount)
            with (
                torch.set_grad_enabled(self._runs_backward),
                torch.compiler.set_stance("force_eager"),
            ):
                self._compute(copy.deepcopy(inputs), watched)
            if self._runs_backward:
                trainer.model.zero_grad()
        return "per item" if _WatchedCount.is_used else "sum"

    def _compute(self, inputs: Any, items: Tensor | None) -> Any:  # noqa: ANN401
        trainer = self._trainer
        if self._runs_backward:
            # The Run takes what this leaves in `.grad`, but cannot reduce it during the pass.
            return trainer.training_step(self._model, inputs, items).detach()
        inputs = trainer._prepare_inputs(inputs)
        with trainer.compute_loss_context_manager():
            return trainer.compute_loss(self._model, inputs, num_items_in_batch=items)

    def _count_input_tokens(self, inputs: object) -> int:
        state = self._trainer.state
        before = state.num_input_tokens_seen
        self._trainer._track_num_input_tokens(inputs)
        count, state.num_input_tokens_seen = state.num_input_tokens_seen - before, before
        return int(count)

    def complete(self, step: Step) -> None:
        """Makes the step's gradient what Trainer's would be, and adds to Trainer's counters."""
        trainer, means = self._trainer, dict(step.metrics)
        terms = math.ceil(step.weight / self._size) if self._combination == "sum" else 1
        if terms > 1:
            gradients = [each.grad for each in self._model.parameters() if each.grad is not None]
            torch._foreach_mul_(gradients, terms)
        trainer._tr_loss += step.loss * terms
        trainer.current_flos += means.pop(_FLOPS) * step.weight
        trainer.state.num_input_tokens_seen += round(means.pop(_INPUT_TOKENS, 0) * step.weight)
        lists = trl_metrics(trainer, "train")
        if _TRL_TOKENS in means:
            trainer._total_train_tokens += round(means.pop(_TRL_TOKENS) * step.weight)
            lists[_TRL_TOTAL] = [trainer._total_train_tokens]
        for name, mean in means.items():
            lists.setdefault(name, []).append(mean)


def _at_least_one(count: Any) -> Any:  # noqa: ANN401
    return count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1)
