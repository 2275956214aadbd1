"""Trains a small language model on streamed text files. It needs `datasets`.

lockstep run --workers 2 examples/streaming.py A.txt B.txt C.txt ...
"""

import argparse
from typing import Any

import datasets
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lockstep

VOCABULARY = 256
CONTEXT = 64


def pack(lines: dict[str, list[str]]) -> dict[str, list[list[int]]]:
    """Joins lines, and cuts them into windows. Bytes stand in for a tokenizer's ids."""
    tokens = list("\n".join(lines["text"]).encode())
    starts = range(0, len(tokens) - CONTEXT, CONTEXT)
    return {"tokens": [tokens[start : start + CONTEXT + 1] for start in starts]}


def stream(files: list[str]) -> Any:  # noqa: ANN401
    """Returns an ordinary IterableDataset, in which each file is a shard."""
    lines = datasets.load_dataset("text", data_files=files, split="train", streaming=True)
    return (
        lines.filter(lambda line: line["text"].strip() != "")
        .map(pack, batched=True, remove_columns="text")
        .shuffle(buffer_size=1000)
        .with_format("torch")
    )


class Model(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.recurrence = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        """Returns the mean loss of predicting each next token."""
        tokens = batch["tokens"]
        states, _ = self.recurrence(self.embedding(tokens[:, :-1]))
        return F.cross_entropy(self.head(states).flatten(0, 1), tokens[:, 1:].flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--reproducible", action="store_true")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = Model(arguments.width).to(lockstep.device())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    # The stream is read in 16 / 4 = 4 lanes, so up to four trainers can share it.
    run = lockstep.Run(
        model,
        optimizer,
        stream(arguments.files),
        global_batch=16,
        micro_batch=4,
        reproducible=arguments.reproducible,
    )
    for epoch in run.epochs(arguments.epochs):
        for _ in epoch.steps(model):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()


if __name__ == "__main__":
    main()
