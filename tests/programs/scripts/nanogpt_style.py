"""A small language model, trained by one flat `while True` loop over a memory-mapped file."""

import math
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

out_path = sys.argv[1]
vocab_size, block_size, width = 31, 12, 16
batch_size, accumulation_steps = 4, 2
max_iters, warmup_iters = 80, 8
eval_interval, eval_iters, log_interval = 15, 3, 10
max_lr, min_lr = 1e-2, 1e-3

dist.init_process_group("gloo")
rank = int(os.environ["RANK"])
master_process = rank == 0
torch.manual_seed(500 + rank)

scratch = tempfile.TemporaryDirectory()
data_dir = Path(scratch.name)
tokens = np.random.default_rng(0).integers(1, 4, 6000).cumsum() % vocab_size
tokens[:5000].astype(np.uint16).tofile(data_dir / "train.bin")
tokens[5000:].astype(np.uint16).tofile(data_dir / "val.bin")
train_data = np.memmap(data_dir / "train.bin", dtype=np.uint16, mode="r")
val_data = np.memmap(data_dir / "val.bin", dtype=np.uint16, mode="r")


def get_batch(split):
    data = train_data if split == "train" else val_data
    starts = torch.randint(len(data) - block_size - 1, (batch_size,)).tolist()
    rows = torch.from_numpy(np.array([data[s : s + block_size + 1] for s in starts], np.int64))
    return rows[:, :-1], rows[:, 1:]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.GELU(),
            nn.Linear(2 * width, width),
            nn.Dropout(0.1),
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        dropout = 0.1 if self.training else 0.0
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        self.positions = nn.Parameter(0.02 * torch.randn(block_size, width))
        self.blocks = nn.Sequential(nn.Dropout(0.1), Block(), Block(), nn.LayerNorm(width))
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.embedding.weight = self.head.weight

    def forward(self, inputs, targets):
        logits = self.head(self.blocks(self.embedding(inputs) + self.positions))
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())


raw_model = LanguageModel()
optimizer = torch.optim.AdamW(
    [
        {"params": [p for p in raw_model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in raw_model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ],
    betas=(0.9, 0.95),
)
scaler = torch.amp.GradScaler("cpu", enabled=False)
model = DDP(raw_model, bucket_cap_mb=0.002)


@torch.no_grad()
def estimate_loss():
    model.eval()
    losses = {
        split: torch.stack([model(*get_batch(split))[1] for _ in range(eval_iters)]).mean()
        for split in ("train", "val")
    }
    model.train()
    return losses


def get_lr(iteration):
    if iteration < warmup_iters:
        return max_lr * (iteration + 1) / warmup_iters
    progress = (iteration - warmup_iters) / (max_iters - warmup_iters)
    return min_lr + (max_lr - min_lr) * (1 + math.cos(math.pi * progress)) / 2


iter_num = 0
best_val_loss = math.inf
tokens_per_second = None
X, Y = get_batch("train")
t0 = time.time()
while True:
    lr = get_lr(iter_num)
    for group in optimizer.param_groups:
        group["lr"] = lr

    if master_process and iter_num % eval_interval == 0:
        losses = estimate_loss()
        best_val_loss = min(best_val_loss, losses["val"].item())
        print(f"iter {iter_num}: train {losses['train']:.4f}, val {losses['val']:.4f}")

    for micro_step in range(accumulation_steps):
        model.require_backward_grad_sync = micro_step + 1 == accumulation_steps
        logits, loss = model(X, Y)
        X, Y = get_batch("train")
        scaler.scale(loss / accumulation_steps).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)

    t1 = time.time()
    dt, t0 = t1 - t0, t1
    if master_process and iter_num % log_interval == 0:
        rate = X.numel() * accumulation_steps / dt
        tokens_per_second = 0.9 * (tokens_per_second or rate) + 0.1 * rate
        print(f"iter {iter_num}: loss {loss.item():.4f}, {tokens_per_second:.0f} tokens/s")
    iter_num += 1
    if iter_num >= max_iters:
        break

if master_process:
    torch.save({**raw_model.state_dict(), "best_val_loss": torch.tensor(best_val_loss)}, out_path)
dist.destroy_process_group()
scratch.cleanup()
