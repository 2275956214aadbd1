"""Fine-tuning that resumes by itself, validates before each epoch, and ends on its best weights."""

import gc
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel

EPOCH_LENGTHS = (9, 90)


class Reporter:
    def __init__(self, path):
        self.log = path.open("a")

    def on_step(self, loss):
        print(loss, file=self.log)


dist.init_process_group("gloo")
stem = f"{sys.argv[1]}.{dist.get_rank()}"
best_file, head_file, history_file = (Path(f"{stem}.{end}") for end in ("best", "head", "json"))
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2))
truth, held_out = torch.randn(6, 2), torch.randn(64, 6)
model = DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
torch.manual_seed(1 + dist.get_rank())

history = json.loads(history_file.read_text()) if history_file.exists() else []
callbacks = [Reporter(Path(f"{stem}.log"))]
best_loss = float("inf")
save_file(net.state_dict(), best_file)
torch.save(net[2].state_dict(), head_file)

for length in EPOCH_LENGTHS:
    gc.collect()
    with torch.no_grad():
        validation_loss = F.mse_loss(net(held_out), held_out @ truth).item()
    if validation_loss < best_loss:
        best_loss = validation_loss
        save_file(net.state_dict(), best_file)
        torch.save(net[2].state_dict(), f"{stem}.part")
        Path(f"{stem}.part").replace(head_file)
    for _ in range(length):
        x = torch.randn(8, 6)
        loss = F.mse_loss(model(x), x @ truth)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for callback in callbacks:
            callback.on_step(loss.item())
        history.append({"loss": loss.item()})
        Path(f"{stem}.part").write_text(json.dumps(history))
        Path(f"{stem}.part").replace(history_file)

if dist.get_rank() == 0:
    results = {
        "last": net.state_dict(),
        "best": load_file(best_file),
        "head": torch.load(head_file),
    }
    torch.save(results | {"losses": [entry["loss"] for entry in history]}, sys.argv[1])
dist.destroy_process_group()
