"""Fine-tunes a Hugging Face language model on the paragraphs of a text. It needs `transformers`.

lockstep run --workers 2 examples/finetune.py YOUR.txt
lockstep export examples/finetune.py tuned --tag best     # for from_pretrained("tuned")
"""

import argparse
import math
import tempfile
from pathlib import Path

import torch
import transformers
from torch import Tensor

import lockstep

IGNORED = -100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=256, help="of a paragraph")
    parser.add_argument("--reproducible", action="store_true")
    arguments = parser.parse_args()

    # One trainer on each node downloads the model, and the others find it in the cache.
    lockstep.once_per_node(
        lambda: transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
    model.to(lockstep.device()).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.eos_token

    paragraphs = [
        part + tokenizer.eos_token
        for part in arguments.text.read_text().split("\n\n")
        if part.strip()
    ]
    samples = tokenizer(paragraphs, truncation=True, max_length=arguments.max_tokens)["input_ids"]
    cut = len(samples) * 9 // 10
    train, validation = samples[:cut], samples[cut:]

    def collate(sequences: list[list[int]]) -> dict[str, Tensor]:
        batch = dict(tokenizer.pad({"input_ids": sequences}, return_tensors="pt"))
        return batch | {"labels": batch["input_ids"].where(batch["attention_mask"] == 1, IGNORED)}

    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    run = lockstep.Run(
        model,
        optimizer,
        train,
        global_batch=8,
        micro_batch=2,
        collate_fn=collate,
        reproducible=arguments.reproducible,
    )
    steps = arguments.epochs * run.steps_per_epoch
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    run.register("scheduler", scheduler)

    def loss(batch: dict[str, Tensor]) -> lockstep.Loss:
        # The model's loss is a mean over the predicted tokens. With their number as the weight,
        # every token counts the same in a step.
        predicted_tokens = (batch["labels"][:, 1:] != IGNORED).sum()
        return lockstep.Loss(model(**batch).loss, weight=predicted_tokens)

    for epoch in run.epochs(arguments.epochs):
        for _ in epoch.steps(loss):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
        score = run.evaluate(validation, loss, name="validation")["loss"]
        run.log(perplexity=math.exp(score))
        if score < run.values.get("best", math.inf):
            run.values["best"] = score
            with tempfile.TemporaryDirectory() as folder:
                model.config.save_pretrained(folder)
                tokenizer.save_pretrained(folder)
                run.save(tag="best", files=folder)


if __name__ == "__main__":
    main()
