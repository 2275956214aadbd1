"""Makes Transformers and Accelerate take a trainer for a single process on its own device."""

import functools
import os
import sys
import types

import torch
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.state import AcceleratorState, PartialState
from transformers import TrainingArguments

from .. import _native, device

# Accelerate creates a process group if it finds one of these.
_RANK_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    *("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"),
)


def hide_torchrun_variables() -> None:
    """A job's first trainers get torchrun's variables, as their script might be written for it."""
    if _native.has_worker():
        for name in _RANK_VARIABLES:
            os.environ.pop(name, None)
        os.environ["ACCELERATE_TORCH_DEVICE"] = str(device())


def refuse_process_group() -> None:
    is_launched = int(os.environ.get("WORLD_SIZE", "1")) > 1
    if not (is_launched or torch.distributed.is_initialized()):
        return
    if not _native.has_worker():
        _native.refuse(
            "this script was started as one rank of a process group, but lockstep.transformers "
            "needs a job; start it with `lockstep run` in place of torchrun or accelerate"
        )
    _native.refuse(
        "a process group exists, and would not survive a regroup; import lockstep.transformers "
        "before making TrainingArguments or an Accelerator, and do not call init_process_group()"
    )


def use_own_device(args: TrainingArguments) -> None:
    """A trainer may see all of the job's GPUs, and Trainer would then use DataParallel."""
    own = device()
    if args.device.type != own.type:
        _native.refuse(
            f"with use_cpu={args.use_cpu}, Transformers would train on {args.device}, but this "
            f"trainer's device is {own}; remove use_cpu, or give the job `--device cpu`"
        )
    args._setup_devices = args.distributed_state.device = own
    args._n_gpu = int(own.type == "cuda")


def act_as_rank_zero(is_leader: bool) -> None:
    """Decides `args.should_save`, `accelerator.is_main_process` and all their likes."""
    for shared in (PartialState._shared_state, AcceleratorState._shared_state):
        shared["process_index"] = shared["local_process_index"] = 0 if is_leader else 1


def warn_of_barriers() -> None:
    """No trainer can wait for a leader, which may be lost and then start anew in another process.

    Accelerate's barrier does nothing in a single process, so the trainers that pass it say so.
    """
    wait = PartialState.wait_for_everyone

    @functools.wraps(wait)
    def warn_and_pass(state: PartialState) -> None:
        if not state.is_main_process:
            _warn_of_barrier()
        wait(state)

    PartialState.wait_for_everyone = warn_and_pass


@functools.cache
def _warn_of_barrier() -> None:
    print(
        "lockstep: warning: wait_for_everyone() does not wait in a job, so this trainer may read "
        "files before rank 0 has written them; use trainer.model, or read them only "
        "`if trainer.is_world_process_zero()`",
        file=sys.stderr,
    )


def read_for_itself(loader: object) -> None:
    """Accelerate has rank 0 read a stream for the others, who would wait for it here."""
    if isinstance(loader, DataLoaderDispatcher):
        loader.state = types.SimpleNamespace(**vars(loader.state) | {"process_index": 0})
