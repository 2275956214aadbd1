"""Moves the progress bar and the experiment trackers to each new leader.

These callbacks, the "reporters", open their bar, file or connection in `on_train_begin`, and only
on rank 0. So they get no events until their trainer leads, and that one first.
"""

import copy
import numbers
import os
import re
import sys
import time
import uuid
from pathlib import Path
from typing import Any

import transformers
from transformers.integrations import MLflowCallback, TensorBoardCallback, WandbCallback
from transformers.trainer_callback import (
    CallbackHandler,
    ProgressCallback,
    TrainerCallback,
    TrainerControl,
    TrainerState,
)

from .. import Run, long_task

# A tracker sends in the background, so a lost leader takes its newest entries with it. The next
# leader repeats all that were logged within this time of the last.
_REPEATED_SECONDS = 120
_MLFLOW_TAG = "lockstep.trainer_run"
# The job has its own position and timings, and these would crowd the scores out of `lockstep list`.
_NOT_FIGURES = re.compile(r"epoch|total_flos|.*_(runtime|per_second|preparation_time)")


def _is_tracker(callback: TrainerCallback) -> bool:
    modules = (kind.__module__ for kind in type(callback).__mro__)
    return any(module.startswith("transformers.integrations") for module in modules)


def is_reporter(callback: TrainerCallback) -> bool:
    return isinstance(callback, ProgressCallback) or _is_tracker(callback)


class ReportingHandler(CallbackHandler):
    """Takes the place of Trainer's handler for the time of training."""

    def __init__(self, handler: CallbackHandler) -> None:
        self.__dict__.update(vars(handler))
        self.reports = False
        self._notes: dict[str, Any] = {}
        self._run: Run | None = None

    def attach(self, run: Run, notes: dict[str, Any]) -> None:
        """`notes` is a dict in the job's state, where each leader finds what the last one knew."""
        self._run, self._notes = run, notes
        # A resumed job gets the id from its checkpoint, and so goes on in the same tracked run.
        notes.update(_new_tracked_run())

    def detach(self) -> None:
        self._run = None

    def call_event(self, event: str, *args: object, **kwargs: object) -> TrainerControl:
        wanted = [each for each in self.callbacks if self.reports or not is_reporter(each)]
        return self._call(wanted, event, *args, **kwargs)

    def _call(
        self, callbacks: list[TrainerCallback], event: str, *args: object, **kwargs: object
    ) -> TrainerControl:
        narrowed = copy.copy(self)
        narrowed.callbacks = callbacks
        return CallbackHandler.call_event(narrowed, event, *args, **kwargs)

    def on_log(
        self,
        args: transformers.TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, Any],
        **kwargs: object,
    ) -> TrainerControl:
        if self._run is not None:
            now, times = time.time(), self._notes["log_times"]
            times.append((now, len(state.log_history) - 1))
            while times[0][0] < now - _REPEATED_SECONDS:
                del times[0]
            figures = {
                name: value
                for name, value in logs.items()
                if isinstance(value, numbers.Real) and not _NOT_FIGURES.fullmatch(name)
            }
            if figures:
                self._run.log(**figures)
        return super().on_log(args, state, control, logs, **kwargs)

    def take_over(self, trainer: transformers.Trainer) -> None:
        """Starts the reporters where the job stands. The trainer must have the job's state."""
        self.reports = True
        # A job that branches off, with --fresh or into another folder, is another run. So is one
        # without a worker.
        is_fresh = os.environ.get("LOCKSTEP_FRESH") == "1"
        if self._notes.get("folder") != os.environ.get("LOCKSTEP_CHECKPOINT_DIR", "") or (
            is_fresh and self._notes["run_id"] != os.environ["LOCKSTEP_JOB"]
        ):
            self._notes.update(_new_tracked_run())
        for callback in list(filter(is_reporter, self.callbacks)):
            try:
                with long_task("starting the experiment trackers"):
                    self._start(trainer, callback)
            except Exception as error:
                # A tracker's outage would otherwise end one leader after another, and so the job.
                if trainer.state.global_step == 0:
                    raise
                self.callbacks.remove(callback)
                print(
                    f"lockstep: {type(callback).__name__} cannot start, so this leader trains on "
                    f"without it; `lockstep events` has the figures. The error was {error!r}",
                    file=sys.stderr,
                )

    def _start(self, trainer: transformers.Trainer, reporter: TrainerCallback) -> None:
        args, state = trainer.args, trainer.state
        continues = _continue_tracked_run(reporter, args, self._notes["run_id"])
        self._call([reporter], "on_train_begin", args, state, trainer.control)
        if _is_tracker(reporter):
            times = self._notes["log_times"]
            self._repeat_log(trainer, reporter, times[0][1] if continues and times else 0)
        elif (bar := reporter.training_bar) is not None:
            bar.n = bar.last_print_n = bar.initial = reporter.current_step = state.global_step

    def hand_over(self) -> None:
        self.reports = False
        for callback in self.callbacks:
            if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
                callback.training_bar.close()

    def _repeat_log(
        self, trainer: transformers.Trainer, tracker: TrainerCallback, start: int
    ) -> None:
        then = copy.copy(trainer.state)
        for entry in trainer.state.log_history[start:]:
            logs = dict(entry)
            then.global_step, then.epoch = logs.pop("step"), logs.get("epoch")
            self._call([tracker], "on_log", trainer.args, then, TrainerControl(), logs=logs)


def _new_tracked_run() -> dict[str, Any]:
    return {
        "run_id": os.environ.get("LOCKSTEP_JOB") or uuid.uuid4().hex[:12],
        "folder": os.environ.get("LOCKSTEP_CHECKPOINT_DIR"),
        "log_times": [],
    }


def _continue_tracked_run(
    tracker: TrainerCallback, args: transformers.TrainingArguments, run_id: str
) -> bool:
    """Points the tracker at the job's one run, and returns whether that is possible."""
    setup = getattr(type(tracker), "setup", None)
    if isinstance(tracker, TensorBoardCallback):
        if getattr(tracker, "logging_dir", None) is None:
            tracker.logging_dir = str(Path(args.output_dir, "runs", run_id))
    elif setup is WandbCallback.setup:
        _continue_in_wandb(args, run_id)
    elif setup is MLflowCallback.setup:
        _continue_in_mlflow(args, run_id)
    else:
        return False
    return True


def _continue_in_wandb(args: transformers.TrainingArguments, run_id: str) -> None:
    import wandb

    if wandb.run is None:
        wandb.init(
            project=os.environ.get("WANDB_PROJECT", "huggingface"),
            name=args.run_name,
            id=os.environ.get("WANDB_RUN_ID", run_id),
            resume="allow",
        )


def _continue_in_mlflow(args: transformers.TrainingArguments, run_id: str) -> None:
    import mlflow

    if mlflow.active_run() is not None or "MLFLOW_RUN_ID" in os.environ:
        return
    if experiment := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
        mlflow.set_experiment(experiment)
    # MLflow chooses a run's id itself, so the job's run is found by a tag.
    found = mlflow.search_runs(
        filter_string=f"tags.`{_MLFLOW_TAG}` = '{run_id}'", output_format="list"
    )
    if not found:
        mlflow.start_run(run_name=args.run_name, tags={_MLFLOW_TAG: run_id})
    elif mlflow.start_run(found[0].info.run_id).data.params:
        # MLflow refuses a parameter that has changed, as the length of a resumed job may have.
        os.environ["MLFLOW_MAX_LOG_PARAMS"] = "0"
