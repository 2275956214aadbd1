"""Language-model pre-training: a small transformer on random windows of a mapped token file.

lockstep run --workers 2 examples/pretrain.py YOUR.txt
"""

import argparse
import uuid
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR
from torch.utils.data import Dataset, Subset

import lockstep

VOCABULARY = 256
CONTEXT = 64
GLOBAL_BATCH = 16
EVALUATED_WINDOWS = 64


def tokenize(text: Path, tokens: Path) -> None:
    """Bytes stand in for a tokenizer's ids."""
    tokens.parent.mkdir(parents=True, exist_ok=True)
    # Nodes that share the folder must not see each other's half-written file.
    partial = tokens.with_suffix(f".{uuid.uuid4().hex}")
    np.fromfile(text, np.uint8).astype(np.uint16).tofile(partial)
    partial.replace(tokens)


class Windows(Dataset[tuple[Tensor, Tensor]]):
    """All windows of CONTEXT tokens, each with its targets. Sample i begins at token i."""

    def __init__(self, tokens: np.ndarray) -> None:
        self.tokens = tokens

    def __len__(self) -> int:
        return max(len(self.tokens) - CONTEXT, 0)

    def __getitem__(self, offset: int) -> tuple[Tensor, Tensor]:
        window = torch.from_numpy(self.tokens[offset : offset + CONTEXT + 1].astype(np.int64))
        return window[:-1], window[1:]

    def spread(self, count: int) -> Dataset[tuple[Tensor, Tensor]]:
        """Returns at most `count` windows, evenly spaced."""
        return Subset(self, range(0, len(self), len(self) // count + 1))


class Transformer(nn.Module):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, 4, 4 * width, 0.1, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, tokens: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, tokens.device)
        x = self.tokens(tokens) + self.positions
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        scores: Tensor = self.head(self.norm(x))
        return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--cache", type=Path, default=Path(".cache"), help="for the token file")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--evaluate-every", type=int, default=200)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--reproducible", action="store_true")
    arguments = parser.parse_args()

    token_file = arguments.cache / f"{arguments.text.name}.tokens"
    lockstep.once_per_node(lambda: tokenize(arguments.text, token_file))
    tokens = np.memmap(token_file, np.uint16, mode="r")
    cut = len(tokens) * 9 // 10
    train, validation = Windows(tokens[:cut]), Windows(tokens[cut:])

    torch.manual_seed(0)
    model = Transformer(arguments.layers, arguments.width).to(lockstep.device())
    if arguments.compile:
        model.compile()
    matrices = [p for p in model.parameters() if p.dim() > 1]
    others = [p for p in model.parameters() if p.dim() <= 1]
    optimizer = torch.optim.AdamW(
        [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}],
        lr=2e-3,
        betas=(0.9, 0.95),
    )
    warm_up = arguments.steps // 20 + 1
    phases = [
        LinearLR(optimizer, 0.01, total_iters=warm_up),
        CosineAnnealingLR(optimizer, arguments.steps - warm_up, eta_min=2e-4),
    ]
    scheduler = SequentialLR(optimizer, phases, [warm_up])
    run = lockstep.Run(
        model,
        optimizer,
        train,
        global_batch=GLOBAL_BATCH,
        micro_batch=4,
        # Sampling with replacement needs no permutation in memory, however long the text is.
        order=lambda epoch, positions: torch.randint(len(train), positions.shape),
        epoch_size=arguments.steps * GLOBAL_BATCH,
        reproducible=arguments.reproducible,
        state={"scheduler": scheduler},
    )

    def loss(batch: list[Tensor]) -> Tensor:
        inputs, targets = batch
        return F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())

    for step in run.steps(loss, max_steps=arguments.steps):
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        run.log(gradient_norm=norm, lr=scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
        if step.number % arguments.evaluate_every == 0:
            run.evaluate(train.spread(EVALUATED_WINDOWS), loss, name="train")
            run.evaluate(validation.spread(EVALUATED_WINDOWS), loss, name="validation")


if __name__ == "__main__":
    main()
