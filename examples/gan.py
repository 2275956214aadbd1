"""A GAN on Fashion-MNIST: each step updates the discriminator, and then the generator.

lockstep run --workers 2 examples/gan.py
"""

import argparse
import gzip
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lockstep

SIDE = 28
NOISE = 64


def read_images(folder: Path, limit: int | None) -> Tensor:
    data = gzip.decompress((folder / "train-images-idx3-ubyte.gz").read_bytes())
    pixels = torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=16)
    return pixels.view(-1, 1, SIDE, SIDE)[:limit] / 127.5 - 1


def make_generator(width: int) -> nn.Module:
    return nn.Sequential(
        nn.ConvTranspose2d(NOISE, 2 * width, SIDE // 4, bias=False),
        nn.BatchNorm2d(2 * width),
        nn.ReLU(),
        nn.ConvTranspose2d(2 * width, width, 4, 2, 1, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.ConvTranspose2d(width, 1, 4, 2, 1),
        nn.Tanh(),
    )


def make_discriminator(width: int) -> nn.Module:
    normed = nn.utils.parametrizations.spectral_norm
    return nn.Sequential(
        normed(nn.Conv2d(1, width, 4, 2, 1)),
        nn.LeakyReLU(0.2),
        normed(nn.Conv2d(width, 2 * width, 4, 2, 1)),
        nn.LeakyReLU(0.2),
        normed(nn.Conv2d(2 * width, 1, SIDE // 4)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).with_name("data"))
    parser.add_argument("--limit", type=int, help="use only this many images")
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--reproducible", action="store_true")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    generator, discriminator = make_generator(arguments.width), make_discriminator(arguments.width)
    model = nn.ModuleDict({"generator": generator, "discriminator": discriminator})
    model.to(lockstep.device())
    g_optimizer = torch.optim.Adam(generator.parameters(), 2e-4, betas=(0.5, 0.999))
    d_optimizer = torch.optim.Adam(discriminator.parameters(), 2e-4, betas=(0.5, 0.999))
    run = lockstep.Run(
        model,
        g_optimizer,
        read_images(arguments.data, arguments.limit),
        global_batch=96,
        micro_batch=16,
        reproducible=arguments.reproducible,
        state={"d_optimizer": d_optimizer},
    )

    def fakes_like(real: Tensor) -> Tensor:
        fakes: Tensor = generator(torch.randn(len(real), NOISE, 1, 1, device=real.device))
        return fakes

    def d_loss(real: Tensor) -> Tensor:
        fakes = fakes_like(real).detach()
        return F.softplus(-discriminator(real)).mean() + F.softplus(discriminator(fakes)).mean()

    def g_loss(real: Tensor) -> Tensor:
        return F.softplus(-discriminator(fakes_like(real))).mean()

    for epoch in run.epochs(arguments.epochs):
        # The generator's loss meets the discriminator as that step's update has left it.
        for _ in epoch.steps(g_loss, before={"discriminator": (d_loss, d_optimizer.step)}):
            g_optimizer.step()


if __name__ == "__main__":
    main()
