"""Trains a small GPT-2 without end, under either Trainer.

usage: trainer_script.py lockstep|torchrun full|lora OUTPUT_DIR
"""

import json
import sys
import time
from typing import Any

import peft
import torch
import transformers
import workloads

CONTEXT = 64


def print_step(args: object, state: transformers.TrainerState, *_: object, **__: object) -> None:
    """Prints the event that `lockstep run --json` has for a step."""
    if state.is_world_process_zero:
        event = {"event": "step", "step": state.global_step, "time": time.time()}
        print(json.dumps(event), flush=True)


def main() -> None:
    contender, workload, folder = sys.argv[1:]
    kind: Any = transformers.Trainer
    if contender == "lockstep":
        import lockstep.transformers

        kind = lockstep.transformers.Trainer

    torch.manual_seed(0)
    shape = {"n_positions": CONTEXT, "n_embd": 256, "n_layer": 4, "n_head": 4}
    config = transformers.GPT2Config(vocab_size=256, bos_token_id=0, eos_token_id=0, **shape)
    model = transformers.GPT2LMHeadModel(config)
    if workload == "lora":
        lora = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
        model = peft.get_peft_model(model, lora)
    text = torch.tensor(list(workloads.TEXT.read_bytes()))
    rows = text.unfold(0, CONTEXT, 2)

    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=workloads.MICRO_BATCH["gpt"],
        max_steps=10**6,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        # Trainer's default would have DDP search each step's graph.
        ddp_find_unused_parameters=False,
    )
    trainer = kind(model, args, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
    trainer.remove_callback(transformers.PrinterCallback)
    if contender == "torchrun":
        printer = transformers.TrainerCallback()
        printer.on_step_end = print_step
        trainer.add_callback(printer)
    trainer.train()


if __name__ == "__main__":
    main()
