"""Semi-supervised training that counts steps, and draws from two loaders of different lengths."""

import random
import sys
from collections import deque

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

try:
    from tqdm import tqdm
except ImportError:
    tqdm = None

STEPS = 80


class Signals(Dataset):
    def __init__(self, count, noise):
        self.signals = torch.randn(count, 12)
        self.labels = self.signals.view(count, 3, 4).sum(2).argmax(1)
        self.noise = noise

    def __len__(self):
        return len(self.signals)

    def __getitem__(self, index):
        signal = self.signals[index]
        noisy = signal + self.noise * torch.randn(12)
        noisy[random.randrange(12)] = 0
        return {"clean": signal, "noisy": noisy, "label": self.labels[index]}


def cycle(loader):
    epoch = 0
    while True:
        loader.sampler.set_epoch(epoch)
        yield from loader
        epoch += 1


def main(out):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(17)
    labeled, unlabeled = Signals(216, 0.1), Signals(312, 0.4)
    model = DistributedDataParallel(
        nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 16), nn.ReLU(), nn.Linear(16, 3))
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, nesterov=True)
    torch.manual_seed(18 + rank)
    random.seed(18 + rank)

    labeled_loader = DataLoader(
        labeled, 4, sampler=DistributedSampler(labeled), num_workers=2, persistent_workers=True
    )
    unlabeled_loader = DataLoader(unlabeled, 8, sampler=DistributedSampler(unlabeled))
    labeled_batches = cycle(labeled_loader)
    unlabeled_batches, unlabeled_epoch = iter(unlabeled_loader), 0

    recent = deque(maxlen=50)
    progress = tqdm(range(STEPS), disable=rank != 0) if tqdm else range(STEPS)
    for step in progress:
        batch = next(labeled_batches)
        try:
            extra = next(unlabeled_batches)
        except StopIteration:
            unlabeled_epoch += 1
            unlabeled_loader.sampler.set_epoch(unlabeled_epoch)
            unlabeled_batches = iter(unlabeled_loader)
            extra = next(unlabeled_batches)

        inputs = [batch["noisy"], extra["clean"], extra["noisy"]]
        logits, clean, noisy = model(torch.cat(inputs)).split([len(x) for x in inputs])
        consistency = F.mse_loss(noisy.softmax(1), clean.detach().softmax(1))
        loss = F.cross_entropy(logits, batch["label"]) + step / STEPS * consistency
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        recent.append(loss.item())
        if tqdm:
            progress.set_postfix(loss=sum(recent) / len(recent), refresh=False)

    if rank == 0:
        torch.save({**model.module.state_dict(), "recent": torch.tensor(list(recent))}, out)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
