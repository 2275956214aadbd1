"""Fine-tunes a language model with Hugging Face's Trainer. It needs `lockstep-torch[transformers]`.

lockstep run --workers 2 examples/trainer.py YOUR.txt    # for from_pretrained("tuned")

Only the import of Trainer differs from a script for torchrun.
"""

import argparse
from pathlib import Path

import transformers

from lockstep.transformers import Trainer

IGNORED = -100


def accuracy(outputs: transformers.EvalPrediction) -> dict[str, float]:
    predicted, labels = outputs.predictions[:, :-1], outputs.label_ids[:, 1:]
    return {"accuracy": (predicted == labels)[labels != IGNORED].mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--output", default="tuned")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--accumulate", type=int, default=2, help="micro-batches per process")
    parser.add_argument("--evaluate-every", type=int, default=20, help="steps")
    parser.add_argument("--report-to", nargs="*", default=[], help="tensorboard, mlflow or wandb")
    arguments = parser.parse_args()

    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    paragraphs = [part for part in arguments.text.read_text().split("\n\n") if part.strip()]
    samples = [tokenizer(part, truncation=True, max_length=128) for part in paragraphs]
    cut = len(samples) * 9 // 10

    trainer = Trainer(
        model=model,
        args=transformers.TrainingArguments(
            output_dir=arguments.output,
            num_train_epochs=arguments.epochs,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=arguments.accumulate,
            learning_rate=arguments.learning_rate,
            lr_scheduler_type="cosine",
            warmup_steps=4,
            max_grad_norm=0.5,
            logging_steps=2,
            eval_strategy="steps",
            eval_steps=arguments.evaluate_every,
            save_steps=arguments.evaluate_every,
            save_total_limit=2,
            load_best_model_at_end=True,
            report_to=arguments.report_to,
        ),
        train_dataset=samples[:cut],
        eval_dataset=samples[cut:],
        processing_class=tokenizer,
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
        compute_metrics=accuracy,
        callbacks=[transformers.EarlyStoppingCallback(early_stopping_patience=3)],
    )
    trainer.train()
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    main()
