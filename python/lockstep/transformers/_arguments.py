"""Refuses the settings that cannot work, and derives the job's from the others."""

import dataclasses
import operator
import os
from collections.abc import Iterator

import transformers
from transformers import TrainingArguments

from .. import _native

_SHARDS = "each trainer holds the whole model; run a sharded one with `lockstep run --snapshots`"
# None of these arguments may be set.
_REFUSED = {
    "deepspeed": _SHARDS,
    "fsdp": _SHARDS,
    "parallelism_config": _SHARDS,
    "auto_find_batch_size": "the batch size belongs to the job; set per_device_train_batch_size",
    "enable_jit_checkpoint": "a job saves by itself when it is stopped; remove it",
    "save_on_each_node": "only the leader saves; remove it, and share output_dir",
    "num_generations": "GRPO and RLOO keep generations on one rank from step to step; run them "
    "with transformers.Trainer",
}
# Trainer's own loop calls these methods, and ours does not.
_UNUSED_METHODS = ("_run_epoch", "get_batch_samples")
# The Run's fingerprint covers the seed, the batch sizes and the optimizer's settings already.
_DECIDE_THE_RESULT = (
    *("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "max_grad_norm"),
    *("label_smoothing_factor", "neftune_noise_alpha", "mixed_precision", "data_seed"),
    *("train_sampling_strategy", "metric_for_best_model", "greater_is_better"),
)
_SIZE_ENTRY = "trainers of the default batch"


def _objections(args: TrainingArguments) -> Iterator[tuple[str, str]]:
    """Yields each argument that cannot work, with the reason and the way out."""
    yield from ((name, why) for name, why in _REFUSED.items() if getattr(args, name, None))
    if not args.average_tokens_across_devices:
        yield (
            "average_tokens_across_devices=False",
            "the loss would depend on the number of trainers; remove it",
        )
    if args.accelerator_config.split_batches:
        yield "split_batches", "give the step's size to the Trainer as global_batch"
    optim = args.optim.value
    if optim.endswith(("lomo", "layerwise")):
        yield f"optim={optim}", "it updates before the gradient is whole; choose another"
    elif optim.startswith(("galore", "apollo")):
        yield f"optim={optim}", "only pickle could send its projectors; choose another"


def refuse_unsupported(trainer: transformers.Trainer) -> None:
    for name, why in _objections(trainer.args):
        _native.refuse(f"lockstep.transformers cannot train with {name}: {why}")
    for name in _UNUSED_METHODS:
        if getattr(type(trainer), name) is not getattr(transformers.Trainer, name):
            _native.refuse(
                f"{type(trainer).__name__} overrides {name}(), which lockstep.transformers never "
                "calls; move that code to compute_loss(), training_step() or a callback"
            )


def refuse_split_model(trainer: transformers.Trainer) -> None:
    if trainer.is_model_parallel or getattr(trainer.model, "tp_size", None) not in (None, 1):
        _native.refuse(
            "the model's device_map or tp_plan puts it on other devices than this trainer's; "
            "load it with device_map=lockstep.device()"
        )


@dataclasses.dataclass(frozen=True)
class BatchSizes:
    micro_batch: int
    global_batch: int
    nominal_trainers: int
    """The job's largest size when its run began, from which the default global batch follows."""
    explanation: str

    @property
    def micro_batches(self) -> int:
        return self.global_batch // self.micro_batch


def batch_sizes(args: TrainingArguments, global_batch: int | None) -> BatchSizes:
    stored = _native.stored_fingerprint().get(f"definition.{_SIZE_ENTRY}")
    trainers = int(stored or os.environ.get("LOCKSTEP_MAX_TRAINERS", "1"))
    micro_batch, accumulation = args.per_device_train_batch_size, args.gradient_accumulation_steps
    if global_batch is None:
        global_batch = micro_batch * accumulation * trainers
        origin = (
            f"per_device_train_batch_size {micro_batch} x gradient_accumulation_steps "
            f"{accumulation} x {trainers}, the job's largest size when it began"
        )
    else:
        global_batch = operator.index(global_batch)
        origin = f"as given, in micro-batches of {micro_batch}"
    if not 0 < micro_batch <= global_batch or global_batch % micro_batch != 0:
        _native.refuse(
            f"global_batch is {global_batch}, but must be a positive multiple of "
            f"per_device_train_batch_size, which is {micro_batch}"
        )
    explanation = f"global_batch is {global_batch} on any number of trainers ({origin})"
    return BatchSizes(micro_batch, global_batch, trainers, explanation)


def definition(args: TrainingArguments, sizes: BatchSizes) -> dict[str, object]:
    """Returns the further settings in which the job's trainers and checkpoints must agree."""
    entries = {name: getattr(args, name) for name in _DECIDE_THE_RESULT} | _changed_in_trl(args)
    named = {name: getattr(value, "value", value) for name, value in entries.items()}
    return named | {_SIZE_ENTRY: sizes.nominal_trainers}


def _changed_in_trl(args: TrainingArguments) -> dict[str, object]:
    """Returns TRL's own settings, such as DPO's beta, where they are not the defaults."""
    config = next((kind for kind in type(args).__mro__ if kind.__module__.startswith("trl.")), None)
    if config is None:
        return {}
    ignored = {field.name for field in dataclasses.fields(TrainingArguments)} | {"dataset_num_proc"}
    return {
        field.name: value
        for field in dataclasses.fields(config)
        if field.name not in ignored
        and isinstance(value := getattr(args, field.name), int | float | str | list)
        and value != field.default
    }
