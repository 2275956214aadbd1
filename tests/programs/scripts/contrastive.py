"""Two encoders trained against the other ranks' embeddings and a queue of older ones."""

import sys
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


@dataclass(frozen=True)
class Config:
    epochs: int = 4
    batch_size: int = 6
    dim: int = 8
    queue_size: int = 72
    lr: float = 5e-3


class GatherWithGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx, local):
        parts = [torch.empty_like(local) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, local.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(grad)
        return grad.chunk(dist.get_world_size())[dist.get_rank()]


class DualEncoder(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.image = nn.Sequential(nn.Linear(12, 24), nn.GELU(), nn.Linear(24, dim))
        self.text = nn.Sequential(nn.Linear(10, 24), nn.GELU(), nn.Dropout(0.1), nn.Linear(24, dim))
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, images, texts):
        return F.normalize(self.image(images)), F.normalize(self.text(texts)), self.log_scale.exp()


class ContrastiveLoss(nn.Module):
    def __init__(self, dim, queue_size):
        super().__init__()
        self.register_buffer("queue", F.normalize(torch.randn(queue_size, dim)))
        self.position = 0

    def forward(self, images, texts, scale):
        all_images, all_texts = GatherWithGrad.apply(images), GatherWithGrad.apply(texts)
        targets = torch.arange(len(images)) + dist.get_rank() * len(images)
        loss = F.cross_entropy(scale * images @ torch.cat([all_texts, self.queue]).T, targets)
        loss = loss + F.cross_entropy(scale * texts @ all_images.T, targets)
        slots = (self.position + torch.arange(len(all_texts))) % len(self.queue)
        self.queue[slots] = all_texts.detach()
        self.position = (self.position + len(all_texts)) % len(self.queue)
        return loss / 2


def train_one_epoch(model, criterion, loader, optimizer, scheduler):
    total = torch.zeros(())
    for images, texts in loader:
        optimizer.zero_grad()
        loss = criterion(*model(images + 0.05 * torch.randn_like(images), texts))
        loss.backward()
        optimizer.step()
        scheduler.step()
        with torch.no_grad():
            model.module.log_scale.clamp_(0, 4)
        total += loss.detach()
    dist.all_reduce(total)
    return total / (len(loader) * dist.get_world_size())


def main(config, out):
    dist.init_process_group("gloo")
    torch.manual_seed(3)
    meaning = torch.randn(288, 5)
    pairs = TensorDataset(meaning @ torch.randn(5, 12), meaning @ torch.randn(5, 10))
    sampler = DistributedSampler(pairs)
    loader = DataLoader(pairs, config.batch_size, sampler=sampler, drop_last=True)
    model = DistributedDataParallel(DualEncoder(config.dim))
    criterion = ContrastiveLoss(config.dim, config.queue_size)
    optimizer = torch.optim.AdamW(model.parameters(), config.lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, (n + 1) / 10))
    torch.manual_seed(100 + dist.get_rank())

    losses = []
    for epoch in range(config.epochs):
        sampler.set_epoch(epoch)
        losses.append(train_one_epoch(model, criterion, loader, optimizer, scheduler))
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {losses[-1]:.4f}")

    if dist.get_rank() == 0:
        result = {**model.module.state_dict(), **criterion.state_dict()}
        torch.save({**result, "losses": torch.stack(losses)}, out)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Config(), sys.argv[1])
