"""Fine-tuning with one loop for training and validation, and a backbone unfrozen half way."""

import sys
import time
from collections import OrderedDict, defaultdict

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.lr_scheduler import ReduceLROnPlateau

EPOCHS, UNFREEZE_AT, BATCH = 4, 2, 5

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
np.random.seed(4)
torch.manual_seed(4)

# The label is the last column, so that one shuffle moves both.
features = np.random.randn(300, 9)
table = np.column_stack([features, (features @ np.random.randn(9, 3)).argmax(1)]).astype("float32")
data = {"train": table[:240], "val": table[240:]}


def make_scheduler(optimizer):
    # No epoch improves by this much, so the rate falls after each but the scheduler's first.
    return ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)


def train_model(net, criterion):
    since = time.time()
    net.backbone.requires_grad_(False)
    model = DDP(net)
    optimizer = torch.optim.SGD(net.head.parameters(), 0.1, momentum=0.9)
    scheduler = make_scheduler(optimizer)
    history = defaultdict(list)
    best_accuracy, best_weights = 0.0, {}

    for epoch in range(EPOCHS):
        if epoch == UNFREEZE_AT:
            net.backbone.requires_grad_(True)
            # DDP reduces only the parameters that needed gradients when it was made.
            model = DDP(net)
            optimizer = torch.optim.Adam(net.parameters(), optimizer.param_groups[0]["lr"] / 5)
            scheduler = make_scheduler(optimizer)

        for phase in ["train", "val"]:
            model.train(phase == "train")
            if phase == "train":
                np.random.shuffle(data[phase])
            shard = data[phase][rank::world_size]
            running_loss, running_hits = 0.0, 0

            for start in range(0, len(shard), BATCH):
                rows = torch.from_numpy(shard[start : start + BATCH])
                inputs, labels = rows[:, :-1], rows[:, -1].long()
                optimizer.zero_grad()
                with torch.set_grad_enabled(phase == "train"):
                    outputs = model(inputs)
                    loss = criterion(outputs, labels)
                    if phase == "train":
                        loss.backward()
                        optimizer.step()
                running_loss += loss.item() * len(rows)
                running_hits += (outputs.argmax(1) == labels).sum()

            totals = torch.tensor([running_loss, running_hits.item()])
            dist.all_reduce(totals)
            epoch_loss, accuracy = (totals / len(data[phase])).tolist()
            history[f"{phase}_loss"].append(epoch_loss)
            if rank == 0:
                print(f"epoch {epoch} {phase}: loss {epoch_loss:.4f}, accuracy {accuracy:.3f}")
            if phase == "val":
                scheduler.step(epoch_loss)
                history["lr"].append(optimizer.param_groups[0]["lr"])
                if accuracy > best_accuracy:
                    best_accuracy = accuracy
                    best_weights = {f"best.{k}": v.clone() for k, v in net.state_dict().items()}

    if rank == 0:
        print(f"trained in {time.time() - since:.1f} s")
    scores = {**history, "best_accuracy": best_accuracy}
    return {**net.state_dict(), **best_weights, **{k: torch.tensor(v) for k, v in scores.items()}}


network = nn.Sequential(
    OrderedDict(
        backbone=nn.Sequential(nn.Linear(9, 24), nn.Tanh(), nn.Linear(24, 16), nn.Tanh()),
        head=nn.Sequential(nn.Dropout(0.1), nn.Linear(16, 12), nn.ReLU(), nn.Linear(12, 3)),
    )
)
result = train_model(network, nn.CrossEntropyLoss())
if rank == 0:
    torch.save(result, sys.argv[1])
dist.destroy_process_group()
