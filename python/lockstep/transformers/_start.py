"""Notices a script that starts from another model than the one that its job goes on with."""

import os
import uuid
import zlib
from pathlib import Path, PurePath
from typing import Any

import torch
import transformers

from .. import _native

_SAMPLED_VALUES = 256
_NAME_ENTRY = "model"
# These fields of an adapter's config say where it came from, and not what it computes.
_PEFT_PROVENANCE = ("base_model_name_or_path", "revision", "peft_version", "inference_mode")


def is_seeded() -> bool:
    """Returns whether the script has set a seed. PyTorch's own is a random one of 64 bits."""
    return torch.initial_seed() < 1 << 32


def definition(trainer: transformers.Trainer) -> dict[str, object]:
    """Returns what decides the model's results, and does not show in the shapes of its tensors."""
    model = trainer.model
    config = getattr(getattr(model, "config", None), "__dict__", {})
    entries: dict[str, object] = {
        f"config.{key}": value
        for key, value in config.items()
        if "drop" in key and isinstance(value, float)
    }
    if name := _model_name(config.get("_name_or_path"), trainer.args.output_dir):
        entries[_NAME_ENTRY] = name
    for adapter, settings in getattr(model, "peft_config", {}).items():
        for key, value in vars(settings).items():
            if key.startswith("_") or key in _PEFT_PROVENANCE or not value:
                continue
            if isinstance(value, set | dict):
                value = sorted(map(str, value.items() if isinstance(value, dict) else value))
            if isinstance(value, int | float | str | list):
                entries[f"peft.{adapter}.{key}"] = getattr(value, "value", value)
    return entries


def _model_name(source: str | None, output_dir: str) -> str | None:
    """Nodes may keep the model in different places, so only the last part of its path counts."""
    if not source:
        return None
    # Some scripts load the newest folder that the job itself has written.
    is_own = Path(source).resolve().is_relative_to(Path(output_dir).resolve())
    if is_own and (stored := _native.stored_fingerprint()):
        return stored.get(f"definition.{_NAME_ENTRY}")
    return PurePath(source).name


def _checksums(model: torch.nn.Module) -> dict[str, int]:
    """Reads only the start of each parameter, which is quick and leaves out added tokens."""
    return {
        name: zlib.crc32(str(parameter.data.flatten()[:_SAMPLED_VALUES].tolist()).encode())
        for name, parameter in model.named_parameters()
        if type(parameter.data) is torch.Tensor and not (parameter.is_meta or parameter.is_sparse)
    }


class Start:
    """The script's initial weights and its output_dir, for comparison with a checkpoint's.

    They are not in the Run's definition, because the trainers of a sound job may differ in both.
    """

    def __init__(self, trainer: transformers.Trainer, *, seeded: bool) -> None:
        """`seeded` says whether the weights that the script draws are the same in each run."""
        self._trainer = trainer
        self._checksums = _checksums(trainer.model)
        # Transformers marks the parameters that it has read from a file.
        repeatable = {
            name
            for name, parameter in trainer.model.named_parameters()
            if seeded or not parameter.requires_grad or hasattr(parameter, "_is_hf_initialized")
        }
        self.record: dict[str, Any] = {
            "job": os.environ.get("LOCKSTEP_JOB") or uuid.uuid4().hex,
            "output_dir": os.path.relpath(trainer.args.output_dir),
            "weights": {
                name: self._checksums[name] for name in self._checksums if name in repeatable
            },
        }
        """This belongs in the job's state."""
        self._has_loaded_state = False
        self._difference = ""

    def compare(self, loaded: dict[str, Any]) -> None:
        """Takes the record of a state that has been loaded, and makes it this job's."""
        own, self._has_loaded_state = self.record, True
        if loaded["job"] == own["job"]:
            return
        differences = []
        theirs = loaded["weights"]
        if changed := [
            name for name, value in own["weights"].items() if theirs.get(name, value) != value
        ]:
            differences.append(f"began with other weights than this script, as in {changed[0]}")
        if loaded["output_dir"] != own["output_dir"] and not _names_its_checkpoint():
            differences.append(f"had the output_dir {loaded['output_dir']}")
        if differences:
            self._difference = f"the checkpoint is of a job that {', and '.join(differences)}"
        loaded.update(job=own["job"], output_dir=own["output_dir"])

    def take_warning(self) -> str | None:
        """Returns, once, how a checkpoint that has been loaded differs from this script."""
        difference, self._difference = self._difference, ""
        if not difference:
            return None
        way_out = "pass --fresh" if _native.has_worker() else "unset LOCKSTEP_RESUME_FROM"
        return (
            f"{difference}. Its weights replace all of the script's, even the frozen ones; for a "
            f"new experiment, {way_out}"
        )

    def refuse_result_of_another(self) -> None:
        """Call this if no step was left, as the script would take the result for its own."""
        if self._difference and not _names_its_checkpoint():
            _native.refuse(
                f"{self._difference}, and it leaves nothing to train; pass --fresh to start over "
                "beside it, or give this job another name or checkpoint.dir"
            )

    def refuse_outdated_reference(self) -> None:
        """Call this as the first epoch begins, when only `init_from` can have changed weights."""
        trainer = self._trainer
        if self._has_loaded_state or not hasattr(trainer, "ref_model"):
            return
        # Without a ref_model, TRL derives the reference from the model that it was given.
        follows_model = trainer.ref_model is None or (
            list(_checksums(trainer.ref_model).values()) == list(self._checksums.values())
        )
        if follows_model and _checksums(trainer.model) != self._checksums:
            _native.refuse(
                "init_from has replaced the model's weights, but TRL took its reference model "
                "from the earlier ones; remove it, and load those weights with from_pretrained()"
            )


def _names_its_checkpoint() -> bool:
    return bool(os.environ.get("LOCKSTEP_RESUME_FROM"))
