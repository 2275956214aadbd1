"""A workload as torchrun's users write it: it resumes from its own checkpoint.

usage: elastic_peer.py FOLDER [WORKLOAD SAVE_EVERY]. Rank 0 adds each step to FOLDER/steps, as
Lockstep's events give it.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import workloads
from peers import Samples, build, indexed_batches
from reference_models import cross_entropy


def main(folder: Path, kind: str = "mlp", save_every: str = "100") -> None:
    checkpoint, log = folder / "state.pt", (folder / "steps").open("a")
    samples = Samples(kind)
    dist.init_process_group("gloo")
    model, optimizer = build("tuned", kind)
    step = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    world = dist.get_world_size()
    batch = workloads.TRAINERS * workloads.MICRO_BATCH[kind] // world
    for inputs, targets in indexed_batches(samples, batch, dist.get_rank(), world):
        optimizer.zero_grad()
        torch.autograd.backward(cross_entropy(model(inputs), targets))
        optimizer.step()
        step += 1
        if dist.get_rank() != 0:
            continue
        event = {"event": "step", "time": time.time(), "step": step, "world_size": world}
        print(json.dumps(event | {"node": os.environ["NODE"]}), file=log, flush=True)
        if step % int(save_every) == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, checkpoint.with_suffix(".part"))
            checkpoint.with_suffix(".part").replace(checkpoint)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
