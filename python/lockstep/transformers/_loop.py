"""Trainer's epochs and steps, as the loop of a Run."""

import copy
import dataclasses
import os
import sys
import time
import weakref
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils.data import IterableDataset
from transformers.trainer_utils import TrainOutput

from .. import Epoch, Run, Step, _native
from . import _arguments, _data, _process, _start
from ._evaluation import Evaluator
from ._loss import MicroBatchLoss
from ._progress import Progress, by_name
from ._reporting import ReportingHandler, is_reporter
from ._saving import Saver

# Trainer steps these schedulers after an evaluation, and not after an update.
_PLATEAU_SCHEDULERS = ("ReduceLROnPlateau", "GreedyLR")


@dataclasses.dataclass
class _Position:
    """A Stateful for where the loop stands, beyond what TrainerState says."""

    epoch_began_after: int = 0
    step_announced: bool = False
    """The callbacks have had `on_step_begin` for the coming step."""
    stops: bool = False
    """A callback has ended the training, but the loop has yet to finish its epoch."""
    ended_in_eval_mode: bool = False

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class TrainingLoop:
    """One call of `Trainer.train`.

    Every trainer runs all of this, callbacks included, so all change their state alike. Only
    writing files and reporting are left to the leader.
    """

    def __init__(
        self,
        trainer: transformers.Trainer,
        sizes: _arguments.BatchSizes,
        resumed_folder: Path | None,
        ignore_keys: list[str] | None,
        *,
        seeded: bool,
    ) -> None:
        self._trainer, self._sizes = trainer, sizes
        self._resumed_folder, self._ignore_keys = resumed_folder, ignore_keys
        self._position = _Position()
        self._grad_norm: torch.Tensor | None = None
        self._learning_rate: float | None = None
        self._start_time = time.time()
        self._warnings: set[str] = set()

        loader = self._prepare_trainer()
        self._loss = MicroBatchLoss(trainer, self._model, sizes.micro_batch)
        self._handler = trainer.callback_handler = ReportingHandler(trainer.callback_handler)
        self.saver = Saver(trainer)
        self._call("on_train_begin")
        self._start = _start.Start(trainer, seeded=seeded)
        self._run = self._make_run(loader)
        self.evaluator = Evaluator(trainer, weakref.proxy(self._run))
        self._run.register("trainer_evaluations", self.evaluator)

    def _prepare_trainer(self) -> Any:  # noqa: ANN401
        """Does what Trainer does before its own loop, and returns its DataLoader."""
        trainer = self._trainer
        trainer.accelerator.free_memory()
        loader = trainer.get_train_dataloader()
        self._streams = isinstance(getattr(loader, "dataset", None), IterableDataset)
        if self._streams and trainer.args.max_steps <= 0:
            _native.refuse("the job does not know a stream's steps beforehand; set max_steps")
        # One process would take the job's steps with this much accumulation.
        alone = copy.copy(trainer.args)
        alone.gradient_accumulation_steps = self._sizes.micro_batches
        epochs, steps_per_epoch, _, self._samples, _, batches, max_steps = (
            trainer.set_initial_training_values(alone, loader)
        )
        self._steps_per_epoch, self._batches_per_epoch = steps_per_epoch, batches
        trainer._init_training_state(max_steps, steps_per_epoch, epochs, None, None)
        self._model, loader = trainer._prepare_for_training(max_steps, loader, None)
        trainer._tr_loss = torch.zeros((), device=trainer.args.device)
        trainer._total_loss_scalar = 0.0
        trainer._globalstep_last_logged = trainer._initial_global_step = 0
        trainer._initial_num_input_tokens_seen = 0
        self._enter_train_mode()
        return loader

    def _make_run(self, loader: Any) -> Run:  # noqa: ANN401
        trainer, args = self._trainer, self._trainer.args
        callbacks = [each for each in self._handler.callbacks if not is_reporter(each)]
        progress = Progress(trainer, callbacks, self._on_state_loaded)
        self._notes = progress.notes
        self._notes["start"] = self._start.record
        state = {
            "scheduler": trainer.lr_scheduler,
            "trainer": progress,
            "trainer_position": self._position,
            "trainer_saves": self.saver,
        }
        if trainer.accelerator.scaler is not None:
            state["scaler"] = trainer.accelerator.scaler
        if getattr(args, "sync_ref_model", False):
            state["trainer_reference"] = trainer.ref_model
        state |= {
            name: each for name, each in by_name(callbacks).items() if hasattr(each, "state_dict")
        }
        data_seed = args.seed if args.data_seed is None else args.data_seed
        run = Run(
            self._model,
            trainer.optimizer.optimizer,
            **_data.run_options(loader, self._sizes, data_seed),
            seed=args.seed,
            reproducible=args.full_determinism,
            state=state,
            definition=_arguments.definition(args, self._sizes) | _start.definition(trainer),
        )
        run._checks.unregistered_state.way_out = (
            "Keep it in a callback that has state_dict() and load_state_dict()"
        )
        self._handler.attach(run, progress.notes)
        return run

    def _on_state_loaded(self) -> None:
        self._trainer.control.should_training_stop = False
        # The speeds that Trainer reports are those of the whole job.
        self._start_time = time.time() - self._notes.get("seconds", 0)
        self._start.compare(self._notes["start"])

    def train(self) -> TrainOutput:
        trainer = self._trainer
        epochs, max_steps = self._length()
        has_trained = False
        for epoch in self._run.epochs(epochs, max_steps=max_steps):
            if not has_trained:
                self._start.refuse_outdated_reference()
            has_trained = True
            # A resume with another batch size or data set moves the end of a job of whole epochs.
            trainer.state.max_steps = self._run.total_steps
            self._run_epoch(epoch)
        if not has_trained:
            self._start.refuse_result_of_another()
        if warning := self._start.take_warning():
            print(f"lockstep: warning: {warning}", file=sys.stderr)
        self._follow_leader()
        self.saver.forget_lost_best_folder()
        if self._position.ended_in_eval_mode:
            self._model.eval()
            trainer.optimizer.eval()
        return trainer._finalize_training(None, self._samples, self._start_time)

    def _length(self) -> tuple[int, int | None]:
        """Returns the job's epochs and steps, such that only what the arguments give ends it."""
        args, state = self._trainer.args, self._trainer.state
        if self._streams:
            # A stream is read again until the last step, whatever length it claims to have.
            return sys.maxsize, state.max_steps
        if args.max_steps > 0:
            return state.max_steps, state.max_steps
        has_whole_epochs = state.num_train_epochs == args.num_train_epochs
        return state.num_train_epochs, None if has_whole_epochs else state.max_steps

    def close(self) -> None:
        """Frees the Run. It would keep the model alive, as no collector sees into the engine."""
        self._handler.detach()
        del self._run

    def _run_epoch(self, epoch: Epoch) -> None:
        trainer, position = self._trainer, self._position
        self._take_rank()
        position.epoch_began_after = trainer.state.global_step
        trainer.state.epoch = float(epoch.number)
        self._call("on_epoch_begin")
        self._announce_step()
        for step in epoch.steps(self._loss):
            self._before_update(epoch, step)
            if position.stops:
                break
            self._update(step)
            self._end_step(epoch)
            if position.stops:
                self._run.stop()
            elif not self._is_epoch_complete():
                self._announce_step()
        # A joiner passes through the epochs that the job has left, without the job's state.
        if self._run._holds_state:
            self._end_epoch(epoch)

    def _is_epoch_complete(self) -> bool:
        state = self._trainer.state
        last = state.max_steps if self._streams else self._run._end_of_epoch
        return bool(state.global_step >= min(last, state.max_steps))

    def _announce_step(self) -> None:
        """Calls `on_step_begin`, which has to precede the forward passes, and so the next body."""
        if not self._position.step_announced:
            self._position.step_announced = True
            self._call("on_step_begin")
            self._enter_train_mode()

    def _before_update(self, epoch: Epoch, step: Step) -> None:
        """Does what needs the job's state, but the model as it was before this step."""
        trainer = self._trainer
        self._follow_leader()
        if warning := self._start.take_warning():
            self._warn(warning)
        if trainer.state.global_step == 0:
            self._before_first_update()
        while trainer.state.global_step + 1 < step.number and not self._position.stops:
            self._end_skipped_step(epoch)
        self._announce_step()

    def _before_first_update(self) -> None:
        if self._resumed_folder and os.environ.get("LOCKSTEP_FRESH") != "1":
            way_out = (
                "give it the earlier job's checkpoint.dir, or pass --fresh"
                if _native.has_worker()
                else "to go on, set LOCKSTEP_RESUME_FROM to the earlier run's folder in "
                "checkpoints/, and to start over, choose another output_dir"
            )
            _native.refuse(
                f"resume_from_checkpoint names {self._resumed_folder}, but the job has found no "
                f"checkpoint of its own; {way_out}"
            )
        # Before the first step, the trainers need not have had the same weights.
        if self._trainer.args.eval_on_start:
            self._trainer._evaluate(None, self._ignore_keys, skip_scheduler=True)
            self._enter_train_mode()

    def _update(self, step: Step) -> None:
        trainer, args = self._trainer, self._trainer.args
        self._loss.complete(step)
        norm = trainer._clip_grad_norm(self._model) if args.max_grad_norm > 0 else None
        self._grad_norm = trainer._get_grad_norm(self._model, grad_norm=norm)
        self._call("on_pre_optimizer_step")
        trainer.optimizer.step()
        self._call("on_optimizer_step")
        self._learning_rate = trainer._get_learning_rate()
        if not trainer.accelerator.optimizer_step_was_skipped:
            self._advance_schedule()
        if args.torch_empty_cache_steps and step.number % args.torch_empty_cache_steps == 0:
            torch.cuda.empty_cache()

    def _advance_schedule(self) -> None:
        scheduler = self._trainer.lr_scheduler
        if not any(kind.__name__ in _PLATEAU_SCHEDULERS for kind in type(scheduler).__mro__):
            scheduler.step()

    def _end_skipped_step(self, epoch: Epoch) -> None:
        """Counts a step that the Run has skipped, so that no evaluation or save is left out."""
        trainer = self._trainer
        self._announce_step()
        # Trainer, too, logs the mean of the others in place of a loss that is not finite.
        unlogged = trainer.state.global_step - trainer._globalstep_last_logged
        trainer._tr_loss += trainer._tr_loss / max(unlogged, 1)
        self._grad_norm = None
        self._learning_rate = trainer._get_learning_rate()
        self._advance_schedule()
        self._end_step(epoch)

    def _end_step(self, epoch: Epoch) -> None:
        state, position = self._trainer.state, self._position
        state.global_step += 1
        if not self._streams and (end := self._run._end_of_epoch):
            # Only the steps that are left are sure to have the present size.
            position.epoch_began_after = end - self._steps_per_epoch
        batches = (state.global_step - position.epoch_began_after) * self._sizes.micro_batches
        state.epoch = epoch.number + min(batches / self._batches_per_epoch, 1.0)
        self._notes["seconds"] = time.time() - self._start_time
        position.step_announced = position.ended_in_eval_mode = False
        self._call("on_step_end")
        self._log_evaluate_and_save(epoch)
        control = self._trainer.control
        if control.should_epoch_stop and not control.should_training_stop:
            _native.refuse(
                "a callback has set should_epoch_stop, but an epoch covers all of its samples; "
                "set should_training_stop, or use a shorter sampler"
            )
        position.stops = control.should_training_stop and state.global_step < state.max_steps

    def _end_epoch(self, epoch: Epoch) -> None:
        trainer, position = self._trainer, self._position
        self._follow_leader()
        while not (self._streams or position.stops or self._is_epoch_complete()):
            self._end_skipped_step(epoch)
        self._call("on_epoch_end")
        self._log_evaluate_and_save(epoch)
        if position.stops or trainer.control.should_training_stop:
            # The final checkpoint must allow a longer job to go on.
            position.stops = False
            self._run.stop()

    def _log_evaluate_and_save(self, epoch: Epoch) -> None:
        trainer, position = self._trainer, self._position
        trainer._maybe_log_save_evaluate(
            trainer._tr_loss,
            self._grad_norm,
            self._model,
            None,
            epoch.number,
            self._ignore_keys,
            self._start_time,
            learning_rate=self._learning_rate,
        )
        if not trainer.model.training:
            position.ended_in_eval_mode = True
            self._enter_train_mode()

    def save(self) -> None:
        """Every trainer calls this where Trainer would write a checkpoint."""
        self._run.save("best" if self.saver.note_save() else None)

    def keep_unlogged_evaluation(self, metrics: dict[str, Any] | None) -> None:
        """Logs what a subclass logs only on rank 0, since this trainer may come to lead."""
        state = self._trainer.state
        if state.is_world_process_zero or not metrics:
            return
        state.log_history.append({**metrics, "epoch": state.epoch, "step": state.global_step})
        self._warn(
            "evaluate() logs nothing on the trainers that are not rank 0, so a metric that only "
            "rank 0 computes is lost from log_history with the leader; compute and log the metrics "
            "on every trainer, without a test of should_save or should_log"
        )

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            self._run._checks.warnings.append(message)

    def _take_rank(self) -> bool:
        """Makes this trainer rank 0 if it leads, and returns whether it does."""
        state, leads = self._trainer.state, self._run.is_leader
        _process.act_as_rank_zero(leads)
        state.is_world_process_zero = state.is_local_process_zero = leads
        return leads

    def _follow_leader(self) -> None:
        """Takes up or lays down the leader's duties. The trainer must have the job's state."""
        trainer, leads = self._trainer, self._take_rank()
        if leads and not self._handler.reports:
            print(f"lockstep: {self._sizes.explanation}", file=sys.stderr)
            self._handler.take_over(trainer)
        elif self._handler.reports and not leads:
            self._handler.hand_over()
        if leads and self.saver.is_folder_due():
            trainer._write_checkpoint_folder()

    def _call(self, event: str) -> None:
        trainer = self._trainer
        trainer.control = getattr(trainer.callback_handler, event)(
            trainer.args, trainer.state, trainer.control
        )

    def _enter_train_mode(self) -> None:
        self._model.train()
        self._trainer.optimizer.train()
