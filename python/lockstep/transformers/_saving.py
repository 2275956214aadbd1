"""Writes Trainer's checkpoint-N folders, and keeps the best model."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from .. import _native, long_task

# This file tells our folders, which have no optimizer state, from those of Transformers' own loop.
_NOTE = "lockstep.txt"
_NOTE_TEXT = "This is the model only. To resume, run the job again: it has its own checkpoints.\n"


def folder_to_resume(output_dir: str, request: str | os.PathLike[str] | bool | None) -> Path | None:
    """Returns the folder that `resume_from_checkpoint` means, provided that a job has written it.

    Many scripts pass the last folder in output_dir, if there is one. That asks for what a job does
    anyway.
    """
    if request is True:
        request = get_last_checkpoint(output_dir) if Path(output_dir).is_dir() else None
    if not request:
        return None
    folder = Path(request).resolve()
    # The leader may just have made the folder, or be deleting it.
    is_foreign = (folder / "trainer_state.json").exists() and not (folder / _NOTE).exists()
    if is_foreign or folder.parent != Path(output_dir).resolve():
        _native.refuse(
            f"resume_from_checkpoint names {folder}, but a job resumes only from Lockstep's "
            "checkpoints; remove it, and load those weights with from_pretrained() if you want them"
        )
    return folder


class Saver:
    """A Stateful that holds the best model, since files may be lost with the leader's node."""

    def __init__(self, trainer: transformers.Trainer) -> None:
        self._trainer = trainer
        # The job last saved after this step, and this process last wrote the folder of that one.
        self._saved_step: int | None = None
        self._written_step: int | None = None
        self._best_step: int | None = None
        self._best_weights: dict[str, Tensor] = {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "saved_step": self._saved_step,
            "best_step": self._best_step,
            "best": self._best_weights,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved_step, self._best_step = state["saved_step"], state["best_step"]
        self._best_weights = state["best"]
        self._name_best_folder()

    def _folder(self, step: int) -> Path:
        return Path(self._trainer.args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{step}")

    def _name_best_folder(self) -> None:
        step = self._best_step
        self._trainer.state.best_model_checkpoint = (
            None if step is None else str(self._folder(step))
        )

    def _weights(self) -> dict[str, Tensor]:
        """Returns the tensors that Trainer would load back. Under PEFT, that is the adapter."""
        model = self._trainer.model
        has_adapter = hasattr(model, "peft_config")
        saved = model.state_dict().keys()
        return {
            name: parameter
            for name, parameter in model.named_parameters()
            if parameter.requires_grad or not has_adapter
        } | {name: buffer for name, buffer in model.named_buffers() if name in saved}

    def note_save(self) -> bool:
        """Every trainer calls this for each save. It returns whether the model is the best yet."""
        state = self._trainer.state
        self._trainer.store_flos()
        self._saved_step, self._written_step = state.global_step, None
        if state.best_global_step == state.global_step:
            self._best_step = state.global_step
            self._name_best_folder()
            if self._trainer.args.load_best_model_at_end:
                self._best_weights.clear()
                for name, tensor in self._weights().items():
                    self._best_weights[name] = tensor.detach().to("cpu", copy=True)
        return bool(self._best_step == state.global_step)

    def is_folder_due(self) -> bool:
        """Returns whether the model is as at the last save, whose folder another was to write.

        A leader may be lost while it writes. The next one learns of that before the next update.
        """
        step: int = self._trainer.state.global_step
        return self._saved_step == step and self._written_step != step

    def begin_folder(self) -> None:
        self._written_step = step = self._trainer.state.global_step
        self._leave_note(step)

    def _leave_note(self, step: int) -> None:
        self._folder(step).mkdir(parents=True, exist_ok=True)
        (self._folder(step) / _NOTE).write_text(_NOTE_TEXT)

    def load_best_model(self) -> None:
        """Also writes the best model's folder if an earlier leader's is not on this node."""
        trainer, weights = self._trainer, self._weights()
        assert self._best_step is not None
        if not self._best_weights:
            _native.refuse(
                f"load_best_model_at_end was off in step {self._best_step}, so the job has not "
                "kept the best model; turn it off again, and load that step's folder"
            )
        with torch.no_grad():
            for name, tensor in self._best_weights.items():
                weights[name].copy_(tensor)
        folder = self._folder(self._best_step)
        if trainer.is_world_process_zero() and not (folder / "trainer_state.json").exists():
            with long_task("saving the best model"):
                self._leave_note(self._best_step)
                trainer.save_model(str(folder), _internal_call=True)

    def forget_lost_best_folder(self) -> None:
        """Trainer's last clean-up fails if the best folder is neither there nor to be written."""
        trainer = self._trainer
        best = trainer.state.best_model_checkpoint
        if best and not trainer.args.load_best_model_at_end and not Path(best).exists():
            trainer.state.best_model_checkpoint = None
