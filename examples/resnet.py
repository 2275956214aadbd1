"""Image classification: a residual network on Fashion-MNIST, with the best model kept.

lockstep run --workers 2 examples/resnet.py
lockstep export examples/resnet.py best.pt --tag best
"""

import argparse
import gzip
import random
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset

import lockstep

SIDE = 28


class Images(Dataset[tuple[Tensor, int]]):
    def __init__(self, folder: Path, split: str, limit: int | None, augment: bool) -> None:
        def read(name: str, header: int) -> Tensor:
            data = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
            return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header)

        self.images = read("images-idx3", 16).view(-1, 1, SIDE, SIDE)[:limit]
        self.labels = read("labels-idx1", 8)[:limit]
        self.augment = augment

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self.images[index] / 255
        # Any of the three global generators will do: each is seeded for this sample and step.
        if self.augment:
            top, left = torch.randint(5, (2,)).tolist()
            image = F.pad(image, (2, 2, 2, 2))[:, top : top + SIDE, left : left + SIDE]
            image = image.flip(2) if random.random() < 0.5 else image
            image = image * np.random.uniform(0.9, 1.1)
        return image, int(self.labels[index])


def convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            convolution(inputs, outputs, stride=stride), nn.ReLU(), convolution(outputs, outputs)
        )
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.branch(x) + self.shortcut(x))


def resnet(width: int) -> nn.Module:
    return nn.Sequential(
        convolution(1, width),
        nn.ReLU(),
        Block(width, width, 1),
        Block(width, 2 * width, 2),
        Block(2 * width, 4 * width, 2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4 * width, 10),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).with_name("data"))
    parser.add_argument("--limit", type=int, help="use only this many images of each split")
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--reproducible", action="store_true")
    arguments = parser.parse_args()

    train = Images(arguments.data, "train", arguments.limit, augment=True)
    test = Images(arguments.data, "t10k", arguments.limit, augment=False)
    torch.manual_seed(0)
    model = resnet(arguments.width).to(lockstep.device())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.2)
    run = lockstep.Run(
        model,
        optimizer,
        train,
        global_batch=128,
        micro_batch=32,
        reproducible=arguments.reproducible,
        state={"scheduler": scheduler},
    )

    def loss(batch: list[Tensor]) -> lockstep.Loss:
        images, labels = batch
        scores = model(images)
        accuracy = (scores.argmax(1) == labels).float().mean()
        return lockstep.Loss(F.cross_entropy(scores, labels), metrics={"accuracy": accuracy})

    for epoch in run.epochs(arguments.epochs):
        # Sums over steps are state too: a trainer that joins in mid-epoch needs them.
        run.values["correct"] = 0.0
        for step in epoch.steps(loss):
            optimizer.step()
            run.values["correct"] += step.metrics["accuracy"] * step.weight
        run.log(train_accuracy=run.values["correct"] / len(train), lr=scheduler.get_last_lr()[0])
        scheduler.step()
        accuracy = run.evaluate(test, loss, name="test", batch_size=250)["accuracy"]
        if accuracy > run.values.get("best", 0):
            run.values["best"] = accuracy
            run.save(tag="best")

    if run.is_leader:
        print(f"best test accuracy: {run.values['best']:.4f}")


if __name__ == "__main__":
    main()
