"""Contrastive learning as in CLIP: match the upper half of each Fashion-MNIST image to its lower.

Every other sample of the global batch is a negative, however many trainers share the step.

lockstep run --workers 2 examples/clip.py --fp16
"""

import argparse
import gzip
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lockstep

HALF = 28 * 14
GLOBAL_BATCH = 192


def read_halves(folder: Path, limit: int | None) -> Tensor:
    data = gzip.decompress((folder / "train-images-idx3-ubyte.gz").read_bytes())
    pixels = torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=16)
    return pixels.view(-1, 2, HALF)[:limit] / 255


class TwoTowers(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.upper, self.lower = (
            nn.Sequential(nn.Linear(HALF, width), nn.GELU(), nn.Linear(width, 32)) for _ in range(2)
        )
        self.logit_scale = nn.Parameter(torch.tensor(math.log(10)))

    def forward(self, halves: Tensor) -> tuple[Tensor, Tensor]:
        return F.normalize(self.upper(halves[:, 0])), F.normalize(self.lower(halves[:, 1]))

    def loss(self, features: tuple[Tensor, Tensor]) -> lockstep.Loss:
        upper, lower = features
        logits = self.logit_scale.exp() * upper.float() @ lower.float().T
        partners = torch.arange(len(logits), device=logits.device)
        loss = (F.cross_entropy(logits, partners) + F.cross_entropy(logits.T, partners)) / 2
        return lockstep.Loss(loss, metrics={"found": (logits.argmax(1) == partners).float().mean()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).with_name("data"))
    parser.add_argument("--limit", type=int, help="use only this many images")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--fp16", action="store_true")
    parser.add_argument("--reproducible", action="store_true")
    arguments = parser.parse_args()

    device = lockstep.device()
    torch.manual_seed(0)
    model = TwoTowers(arguments.width).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    scaler = torch.amp.GradScaler(device.type, enabled=arguments.fp16)
    run = lockstep.Run(
        model,
        optimizer,
        read_halves(arguments.data, arguments.limit),
        global_batch=GLOBAL_BATCH,
        micro_batch=32,
        reproducible=arguments.reproducible,
        state={"scaler": scaler},
    )

    def encode(halves: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(device.type, torch.float16, enabled=arguments.fp16):
            features: tuple[Tensor, Tensor] = model(halves)
        return features

    for epoch in run.epochs(arguments.epochs):
        for _ in epoch.steps(model.loss, features=encode):
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()


if __name__ == "__main__":
    main()
