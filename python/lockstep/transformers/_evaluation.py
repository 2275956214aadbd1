"""Shares the evaluations of the training loop among the trainers.

The trainers split the batches, and each gets all the outputs through the coordinator. Where that
cannot be done, each runs Trainer's own loop over all batches. Either way all get the same metrics,
so that they agree on the best model and on stopping early.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.utils.data import DataLoader, Subset
from transformers.trainer_pt_utils import EvalLoopContainer
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, denumpify_detensorize

from .. import Loss, Run, long_task
from .._nested import leaves
from ._data import batch_sampler_of, counting
from ._loss import take_new_trl_metrics, trl_metrics
from ._packing import pack, unpack

# These stay a little below the limits of Run.evaluate on predictions.
_BATCH_BYTES = 30 << 20
_ALL_BYTES = 480 << 20
_PADDING = -100


class Evaluator:
    """A Stateful that stands in for `evaluation_loop`. Every trainer must make the same calls."""

    def __init__(self, trainer: transformers.Trainer, run: Run) -> None:
        self._trainer, self._run = trainer, run
        # The outputs of the evaluations with these names have proved too large to be gathered.
        self._too_large: set[str] = set()

    def state_dict(self) -> dict[str, Any]:
        return {"too_large": self._too_large}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._too_large = state["too_large"]

    def evaluate(
        self,
        loader: DataLoader[Any],
        name: str,
        loss_only: bool,
        ignore_keys: list[str] | None,
        evaluate_alone: Callable[[], EvalLoopOutput],
    ) -> EvalLoopOutput:
        args = self._trainer.args
        can_share = (
            batch_sampler_of(loader) is not None
            and len(loader) > 0
            and not (args.batch_eval_metrics or args.eval_use_gather_object)
        )
        if can_share and name not in self._too_large:
            if (batches := self._gather(loader, name, loss_only, ignore_keys)) is not None:
                with long_task("compute_metrics"):
                    return self._summarize(loader, batches, name)
            self._too_large.add(name)
        output = evaluate_alone()
        return output._replace(metrics=self._agree_on(output.metrics, name))

    def _gather(
        self, loader: DataLoader[Any], name: str, loss_only: bool, ignore_keys: list[str] | None
    ) -> list[dict[str, Any]] | None:
        """Returns the outputs of each batch, or None if they are too large."""
        trainer, sampler = self._trainer, batch_sampler_of(loader)
        assert sampler is not None
        limit = min(_BATCH_BYTES, _ALL_BYTES // len(loader))

        def compute(batch: tuple[Any, int]) -> Loss:
            outputs = self._predict(*batch, loss_only, ignore_keys)
            size = sum(leaf.nbytes for _, leaf in leaves(outputs) if isinstance(leaf, Tensor))
            packed = pack(outputs, f"of {name}") if size <= limit else None
            if packed is None or len(packed) > limit:
                packed = torch.empty(0, dtype=torch.uint8)
            loss = torch.tensor(torch.nan) if outputs["loss"] is None else outputs["loss"].mean()
            return Loss(
                loss,
                weight=outputs["samples"] if loss.isfinite() else 0,
                predictions={"bytes": packed, "sizes": torch.tensor([len(packed)])},
            )

        trainer.model.eval()
        trainer.optimizer.eval()
        gathered = self._run.evaluate(
            Subset(loader.dataset, [index for batch in sampler for index in batch]),
            compute,
            name=name,
            batch_size=sampler.batch_size,
            collate_fn=counting(loader.collate_fn),
        ).predictions
        sizes = gathered["sizes"].tolist()
        return list(map(unpack, gathered["bytes"].split(sizes))) if all(sizes) else None

    def _predict(
        self,
        inputs: Any,  # noqa: ANN401
        samples: int,
        loss_only: bool,
        ignore_keys: list[str] | None,
    ) -> dict[str, Any]:
        trainer = self._trainer
        lists = trl_metrics(trainer, "eval")
        lengths = {name: len(values) for name, values in lists.items()}
        loss, logits, labels = trainer.prediction_step(
            trainer.model, inputs, loss_only, ignore_keys=ignore_keys
        )
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        main_input = getattr(trainer.model, "main_input_name", "input_ids")
        return {
            "samples": samples,
            "loss": loss,
            "logits": logits,
            "labels": labels,
            "inputs": inputs[main_input] if "inputs" in trainer.args.include_for_metrics else None,
            "trl": take_new_trl_metrics(lists, lengths),
        }

    def _summarize(
        self, loader: DataLoader[Any], batches: list[dict[str, Any]], name: str
    ) -> EvalLoopOutput:
        trainer, args = self._trainer, self._trainer.args
        handler = trainer.callback_handler
        handler.eval_dataloader = loader
        lists = trl_metrics(trainer, "eval")
        if hasattr(trainer, "_total_train_tokens"):
            lists["num_tokens"] = [trainer._total_train_tokens]
        for batch in batches:
            trainer.control = handler.on_prediction_step(args, trainer.state, trainer.control)
            for figure, value in batch["trl"].items():
                lists.setdefault(figure, []).append(value)
            if batch["loss"] is not None:
                batch["loss"] = batch["loss"].repeat(batch["samples"])

        def join(key: str) -> Any:  # noqa: ANN401
            container = EvalLoopContainer(args.eval_do_concat_batches, padding_index=_PADDING)
            for batch in batches:
                if batch[key] is not None:
                    container.add(batch[key])
            return container.get_arrays()

        losses, logits, labels, inputs = map(join, ("loss", "logits", "labels", "inputs"))
        metrics = {}
        if trainer.compute_metrics is not None and logits is not None and labels is not None:
            wanted_losses = losses if "loss" in args.include_for_metrics else None
            prediction = EvalPrediction(logits, labels, inputs=inputs, losses=wanted_losses)
            metrics = denumpify_detensorize(trainer.compute_metrics(prediction))
        if losses is not None:
            losses = np.hstack(losses) if isinstance(losses, list) else losses
            if args.logging_nan_inf_filter and np.isfinite(losses).any():
                losses = losses[np.isfinite(losses)]
            metrics[f"{name}_loss"] = losses.mean().item()
        named = dict(_with_prefix(f"{name}_", metrics))
        return EvalLoopOutput(logits, labels, named, sum(batch["samples"] for batch in batches))

    def _agree_on(self, metrics: dict[str, Any], name: str) -> dict[str, Any]:
        """Gives every trainer the numbers of one, as different devices may round differently."""
        numbers = {key: value for key, value in metrics.items() if type(value) in (int, float)}
        loss = torch.tensor(numbers.get(f"{name}_loss", torch.nan))
        result = Loss(loss, predictions={"bytes": pack(numbers, f"of {name}")})
        scores = self._run.evaluate([0], lambda _: result, name=name, collate_fn=list)
        agreed: dict[str, Any] = unpack(scores.predictions["bytes"])
        return metrics | agreed


def _with_prefix(prefix: str, metrics: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((prefix + key.removeprefix(prefix), value) for key, value in metrics.items())
