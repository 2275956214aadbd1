"""Fine-tunes a language model with LoRA under TRL's SFTTrainer, on text that is streamed.

lockstep run --workers 2 examples/sft.py YOUR/*.txt    # for PEFT's from_pretrained("adapter")

It needs `lockstep-torch[transformers,datasets]`, `trl` and `peft`. Each line is one sample.
"""

import argparse

import datasets
import peft
import trl

import lockstep
from lockstep.transformers import Trainer


class ElasticSFTTrainer(Trainer, trl.SFTTrainer):
    pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--output", default="adapter")
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()

    lines = datasets.load_dataset("text", data_files=arguments.files, split="train", streaming=True)
    trainer = ElasticSFTTrainer(
        model=arguments.model,
        args=trl.SFTConfig(
            output_dir=arguments.output,
            model_init_kwargs={"device_map": None},
            max_steps=arguments.steps,
            max_length=128,
            per_device_train_batch_size=2,
            learning_rate=1e-3,
            logging_steps=2,
            bf16=lockstep.device().type == "cuda",
        ),
        train_dataset=lines.filter(lambda line: line["text"].strip()).shuffle(0, buffer_size=100),
        peft_config=peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
        global_batch=8,
    )
    trainer.train()
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    main()
