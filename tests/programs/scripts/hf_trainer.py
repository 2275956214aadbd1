"""A tiny GPT-2 under Transformers' Trainer, with accumulation, evaluation and logging."""

import sys
import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

VOCABULARY, LENGTH = 32, 10


def make_examples(count):
    rows = torch.randint(1, 4, (count, LENGTH)).cumsum(1) % VOCABULARY
    return [{"input_ids": row, "labels": row} for row in rows]


def main(out, output_dir):
    set_seed(5)
    config = GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=LENGTH,
        n_embd=16,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    args = TrainingArguments(
        output_dir=output_dir,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        num_train_epochs=4,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=5e-3,
        lr_scheduler_type="cosine",
        warmup_steps=5,
        weight_decay=0.01,
        eval_strategy="steps",
        eval_steps=20,
        logging_steps=7,
        save_strategy="no",
        report_to="none",
    )
    trainer = Trainer(
        model=GPT2LMHeadModel(config),
        args=args,
        train_dataset=make_examples(180),
        eval_dataset=make_examples(24),
    )
    summary = trainer.train()

    if trainer.is_world_process_zero():
        result = dict(trainer.model.state_dict())
        result["training_loss"] = torch.tensor(summary.training_loss)
        for key in ("loss", "eval_loss"):
            result[key] = torch.tensor([e[key] for e in trainer.state.log_history if key in e])
        torch.save(result, out)
    trainer.accelerator.end_training()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(sys.argv[1], directory)
