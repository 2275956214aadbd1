"""Trains the cases in FOLDER/cases.json with real DDP on four processes, as a textbook would."""

import itertools
import json
import math
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from reference_models import Classifier, Gpt, cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WORLD_SIZE = 4


def build_model(job):
    torch.manual_seed(job["seed"])
    sizes = {key: value for key, value in job["model"].items() if key != "kind"}
    if job["model"]["kind"] == "gpt":
        return Gpt(**sizes)
    return Classifier((1, 8, 8) if "channels" in sizes else (64,), **sizes)


def load_data(folder, job):
    if job["model"]["kind"] == "gpt":
        context = job["model"]["context"]
        windows = torch.tensor(list((folder / "text").read_bytes())).unfold(0, context + 1, context)
        return TensorDataset(windows[:, :-1], windows[:, 1:])
    inputs, targets = (torch.from_numpy(np.load(folder / name)) for name in ("x.npy", "y.npy"))
    return TensorDataset(inputs / 255, targets)


def train(folder, job):
    model = DistributedDataParallel(build_model(job))
    settings = dict(job["optimizer"])
    kind = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[settings.pop("kind")]
    optimizer = kind(model.parameters(), **settings)
    steps, warmup = job["max_steps"], job.get("schedule", {}).get("warmup_steps", 0)

    def factor(done):
        if "schedule" not in job:
            return 1
        if done < warmup:
            return (done + 1) / warmup
        return (1 + math.cos(math.pi * (done - warmup) / (steps - warmup))) / 2

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    data = load_data(folder, job)
    sampler = DistributedSampler(data, seed=job["seed"])
    losses = []
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        for inputs, targets in DataLoader(data, job["micro_batch"], sampler=sampler):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=job.get("precision") == "bf16"):
                loss = cross_entropy(model(inputs), targets)
            loss.backward()
            if "clip_grad_norm" in job:
                torch.nn.utils.clip_grad_norm_(model.parameters(), job["clip_grad_norm"])
            optimizer.step()
            scheduler.step()
            total = loss.detach().clone()
            dist.all_reduce(total)
            losses.append(total.item() / WORLD_SIZE)
            if len(losses) == steps:
                return {"state": model.module.state_dict(), "losses": losses}
    return None


def main(rank, folder):
    store = f"file://{folder}/rendezvous"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=WORLD_SIZE)
    for name, job in json.loads((folder / "cases.json").read_text()).items():
        result = train(folder, job)
        if rank == 0:
            torch.save(result, folder / f"{name}.ddp.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(
        main, (Path(sys.argv[1]),), WORLD_SIZE, start_method="fork"
    )
