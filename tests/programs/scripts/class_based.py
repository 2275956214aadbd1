"""An image classifier whose whole training state lives in a Trainer object."""

import argparse
import contextlib
import copy
import random
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Images(Dataset):
    def __init__(self, count, seed, transform=None):
        generator = torch.Generator().manual_seed(seed)
        self.labels = torch.randint(4, (count,), generator=generator)
        self.images = torch.randn(count, 1, 6, 6, generator=generator)
        self.images[torch.arange(count), 0, self.labels] += 1.5
        self.transform = transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index]
        return self.transform(image) if self.transform else image, self.labels[index]


def augment(image):
    if random.random() < 0.5:
        image = image.flip(-1)
    return image * np.random.uniform(0.8, 1.2) + 0.1 * torch.randn_like(image)


class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0

    def update(self, value, count=1):
        self.total += value * count
        self.count += count

    @property
    def mean(self):
        return self.total / self.count


class Ema:
    def __init__(self, model, decay):
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        self.decay, self.updates = decay, 0

    def update(self, model):
        self.updates += 1
        decay = min(self.decay, self.updates / (self.updates + 5))
        for ours, theirs in zip(self.model.parameters(), model.parameters(), strict=True):
            ours.data.mul_(decay).add_(theirs.data, alpha=1 - decay)
        for ours, theirs in zip(self.model.buffers(), model.buffers(), strict=True):
            ours.data.copy_(theirs.data)


class Trainer:
    def __init__(self, model, train_set, val_set, args):
        self.args = args
        self.model = DistributedDataParallel(model, bucket_cap_mb=0.0005)
        self.ema = Ema(model, 0.95)
        self.criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
        self.train_loader = DataLoader(
            train_set, batch_size=4, sampler=DistributedSampler(train_set), num_workers=2
        )
        self.val_loader = DataLoader(
            val_set, batch_size=8, sampler=DistributedSampler(val_set, shuffle=False)
        )
        self.optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(
            self.optimizer,
            max_lr=0.1,
            epochs=args.epochs,
            steps_per_epoch=len(self.train_loader) // args.accumulate,
        )
        self.global_step = 0
        self.best_loss, self.best_state = float("inf"), None
        self.history = []

    def train_epoch(self, epoch):
        self.model.train()
        self.train_loader.sampler.set_epoch(epoch)
        losses, batch_time = Meter(), Meter()
        end = time.perf_counter()
        for i, (images, labels) in enumerate(self.train_loader):
            last = (i + 1) % self.args.accumulate == 0
            with contextlib.nullcontext() if last else self.model.no_sync():
                loss = self.criterion(self.model(images), labels)
                (loss / self.args.accumulate).backward()
            if last:
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.scheduler.step()
                self.ema.update(self.model.module)
                self.global_step += 1
            losses.update(loss.item(), len(labels))
            batch_time.update(time.perf_counter() - end)
            end = time.perf_counter()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {losses.mean:.4f}, {batch_time.mean:.4f} s a batch")
        return losses.mean

    @torch.no_grad()
    def validate(self):
        self.model.eval()
        losses = Meter()
        for images, labels in self.val_loader:
            losses.update(self.criterion(self.model(images), labels).item(), len(labels))
        sums = torch.tensor([losses.total, losses.count])
        dist.all_reduce(sums)
        return (sums[0] / sums[1]).item()

    def fit(self):
        for epoch in range(self.args.epochs):
            train_loss = self.train_epoch(epoch)
            val_loss = self.validate()
            self.history.append((train_loss, val_loss))
            if val_loss < self.best_loss:
                self.best_loss = val_loss
                self.best_state = copy.deepcopy(self.model.module.state_dict())

    def save(self, path):
        result = dict(self.model.module.state_dict())
        result |= self.ema.model.state_dict(prefix="ema.")
        result |= {f"best.{name}": value for name, value in self.best_state.items()}
        for name in ("best_loss", "history", "global_step"):
            result[name] = torch.tensor(getattr(self, name))
        torch.save(result, path)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("out")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--accumulate", type=int, default=2)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Conv2d(4, 6, 3, stride=2, padding=1),
        nn.BatchNorm2d(6),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(54, 4),
    )
    trainer = Trainer(model, Images(384, 1, augment), Images(48, 2), args)
    trainer.fit()
    if dist.get_rank() == 0:
        trainer.save(args.out)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
