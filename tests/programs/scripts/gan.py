"""A Wasserstein GAN: two optimizers, and several steps of the critic to one of the generator."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

ITERATIONS, N_CRITIC, LATENT, BATCH = 24, 3, 4, 16


def sample_ring(count):
    angle = torch.randint(8, (count,)) * torch.pi / 4
    return torch.stack([angle.cos(), angle.sin()], dim=1) + 0.05 * torch.randn(count, 2)


def main(out):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(7 + rank)
    generator = DDP(
        nn.Sequential(
            nn.Linear(LATENT, 16),
            nn.BatchNorm1d(16),
            nn.ReLU(),
            nn.Linear(16, 16),
            nn.ReLU(),
            nn.Linear(16, 2),
        )
    )
    critic = DDP(
        nn.Sequential(
            nn.utils.parametrizations.spectral_norm(nn.Linear(2, 16)),
            nn.LeakyReLU(0.2),
            nn.Linear(16, 16),
            nn.LeakyReLU(0.2),
            nn.Linear(16, 1),
        )
    )
    opt_g = torch.optim.Adam(generator.parameters(), 2e-3, betas=(0.5, 0.9))
    opt_c = torch.optim.RMSprop(critic.parameters(), 2e-3)
    fixed_noise = torch.randn(8, LATENT)
    samples, distances = [], []

    for iteration in range(ITERATIONS):
        for _ in range(N_CRITIC):
            fake = generator(torch.randn(BATCH, LATENT)).detach()
            real_score, fake_score = critic(torch.cat([sample_ring(BATCH), fake])).chunk(2)
            loss_c = fake_score.mean() - real_score.mean()
            opt_c.zero_grad()
            loss_c.backward()
            opt_c.step()
            for parameter in critic.parameters():
                parameter.data.clamp_(-0.3, 0.3)
        distances.append(-loss_c.item())

        loss_g = -critic(generator(torch.randn(BATCH, LATENT))).mean()
        opt_g.zero_grad()
        loss_g.backward()
        opt_g.step()

        if rank == 0 and iteration % 5 == 0:
            generator.eval()
            with torch.no_grad():
                samples.append(generator.module(fixed_noise))
            generator.train()
            print(f"iteration {iteration}: critic {loss_c.item():.4f}, gen {loss_g.item():.4f}")

    if rank == 0:
        result = {"samples": torch.stack(samples), "distances": torch.tensor(distances)}
        result |= generator.module.state_dict(prefix="generator.")
        result |= critic.module.state_dict(prefix="critic.")
        torch.save(result, out)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
