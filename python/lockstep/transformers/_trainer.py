"""The Trainer class, which overrides the methods in which a job differs from one process."""

import os
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from torch.utils.data import DataLoader
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from .. import _native, long_task
from . import _arguments, _process, _saving, _start
from ._loop import TrainingLoop


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` whose job goes on, in the same processes, as trainers come and go.

    To give a subclass of `transformers.Trainer` the same, derive from both, with this one first.
    """

    _loop: TrainingLoop | None = None
    _resumed_folder: Path | None = None
    _shares_evaluation = False
    # A job has one loop, so this is true once any Trainer of the process has begun to train.
    _job_has_trained = False

    def __init__(self, *args: Any, global_batch: int | None = None, **kwargs: Any) -> None:  # noqa: ANN401
        """Takes the arguments of the Trainer that it is combined with, and one more.

        Args:
            global_batch: Samples per step, over all trainers. It is a multiple of
                `per_device_train_batch_size`. Default: what torchrun would give at the job's
                largest size when it began.
        """
        self._global_batch = global_batch
        # Trainer is about to set a seed, which comes too late for a model that exists.
        self._was_seeded = _start.is_seeded()
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        """This is the first method that `__init__` calls once it has the arguments."""
        _process.refuse_process_group()
        _arguments.refuse_unsupported(self)
        _process.use_own_device(self.args)
        # The job's own checkpoints hold the optimizer's state.
        self.args.save_only_model = True
        super().create_accelerator_and_postprocess()

    def train(
        self,
        resume_from_checkpoint: str | os.PathLike[str] | bool | None = None,
        trial: object = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """Trains the job's remaining steps. A job resumes without being told to."""
        if trial is not None:
            self.hyperparameter_search()
        if Trainer._job_has_trained:
            _native.refuse("a job calls train() once; make each stage of the training its own job")
        Trainer._job_has_trained = _native.has_worker()
        _arguments.refuse_split_model(self)
        self._resumed_folder = _saving.folder_to_resume(
            self.args.output_dir, resume_from_checkpoint
        )
        return super().train(ignore_keys_for_eval=ignore_keys_for_eval)

    def hyperparameter_search(self, *_: object, **__: object) -> NoReturn:
        _native.refuse(
            "a job trains once, so hyperparameter_search() cannot; submit a job per trial"
        )

    def _inner_training_loop(
        self, *_: object, ignore_keys_for_eval: list[str] | None = None, **__: object
    ) -> TrainOutput:
        sizes = _arguments.batch_sizes(self.args, self._global_batch)
        seeded = self._was_seeded or self.model_init is not None
        self._loop = TrainingLoop(
            self, sizes, self._resumed_folder, ignore_keys_for_eval, seeded=seeded
        )
        try:
            return self._loop.train()
        finally:
            # A job goes on to record what the script logs after its training.
            if not _native.has_worker():
                self._loop.close()
            self._loop = None

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:  # noqa: ANN401
        """Only the loop calls this, so all trainers do. A script may call `evaluate` on one."""
        self._shares_evaluation = True
        entries = len(self.state.log_history)
        try:
            metrics = super()._evaluate(*args, **kwargs)
        finally:
            self._shares_evaluation = False
        if self._loop is not None and len(self.state.log_history) == entries:
            self._loop.keep_unlogged_evaluation(metrics)
        return metrics

    def evaluation_loop(
        self,
        dataloader: DataLoader[Any],
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        own_loop = super().evaluation_loop

        def alone() -> EvalLoopOutput:
            with long_task(description.lower()):
                _process.read_for_itself(dataloader)
                return own_loop(
                    dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
                )

        if self._loop is None or not self._shares_evaluation or description != "Evaluation":
            return alone()
        loss_only = (
            self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        )
        return self._loop.evaluator.evaluate(
            dataloader, metric_key_prefix, loss_only, ignore_keys, alone
        )

    def _save_checkpoint(self, model: torch.nn.Module, trial: object) -> None:
        if self._loop is not None:
            self._loop.save()
        if self.is_world_process_zero():
            self._write_checkpoint_folder()

    def _write_checkpoint_folder(self) -> None:
        if self._loop is not None:
            self._loop.saver.begin_folder()
        with long_task("saving the model"):
            super()._save_checkpoint(self.model, None)

    def _load_best_model(self) -> None:
        assert self._loop is not None
        self._loop.saver.load_best_model()
