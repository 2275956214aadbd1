"""Sets up tests/programs/probe_trainer.cc or .py, and reads what it wrote down.

Its settings are RunOptions' fields, and:
  epochs, max_steps, momentum, clip, warmup_steps, eval_samples, evaluate_every, break_at
  weights_seed          without it, each process starts from other weights
  odd_seed              the seed of processes that start while the file be-odd exists
  noisy                 adds BatchNorm and dropout
  forward_microseconds  slows each micro-batch down; in C++ fivefold if the variable SLOW is set
  quiet                 notes nothing about steps
  faults                a list, of which each is carried out by the first trainer to qualify:
    at        forward, backward, reducing, summing, body, waiting, forming, transferring,
              saving, evaluation, before_steps, after_steps or after_loop; or one of the
              events in tests/nccl/stand_in.h
    do        kill, throw, wait until the file go-on exists, or for `seconds` (default: for
              good) freeze or sleep
    file      part of the path that is being saved
    step      it has begun the body of this step or a later one; END once its last epoch is over
    joiner    whether it has never run a body
    after     the index of a fault that has been carried out
    everyone  not only the first

While the file disk-is-full exists, its saves fail.
"""

import json

import numpy as np

from .programs import BUILD, NCCL_STAND_IN, ROOT, program_path

IGNORED = -100
END = 2**31 - 1
FAULTS = BUILD / "lib/libprobe_faults.so"


def in_cpp():
    return [program_path("probe-trainer")]


def in_python():
    script = ROOT / "tests/programs/probe_trainer.py"
    return ["env", f"LD_PRELOAD={FAULTS}", program_path("python"), str(script)]


def make_data(samples, tokens=2):
    random = np.random.default_rng(1)
    inputs = random.normal(size=(samples, tokens, 4)).astype(np.float32)
    return inputs, random.integers(0, 3, (samples, tokens))


def write_job(folder, data, job=(), command=None, nccl=False, **settings):
    """With `nccl`, its trainers take the GPU's path over the stand-in for NCCL."""
    folder.mkdir(exist_ok=True)
    np.save(folder / "x.npy", data[0])
    np.save(folder / "y.npy", data[1])
    (folder / "probe.json").write_text(json.dumps(settings))
    command = command or in_cpp()
    if nccl:
        command = ["env", f"LD_PRELOAD={FAULTS} {NCCL_STAND_IN}", *command]
    keys = {"command": command, "working_dir": ".", "checkpoint": {"dir": "out"}}
    (folder / "job.yaml").write_text(json.dumps(keys | dict(job)))
    return folder / "job.yaml"


def read(folder):
    """Returns each process's observations. A line that is still being written is left out."""
    logs = (path.read_text().split("\n")[:-1] for path in sorted(folder.glob("probe-*.jsonl")))
    return [[json.loads(line) for line in lines] for lines in logs]


def notes(folder, key):
    return [note for process in read(folder) for note in process if key in note]


def micro_batches(folder):
    """Returns the notes on the micro-batches of each step whose body ran, from all trainers."""
    steps = {}
    for process in read(folder):
        pending = []
        for note in [n for n in process if "trained" in n or "step" in n][1:]:  # Less the warm-up.
            if "trained" in note:
                pending.append(note)
            else:
                steps.setdefault(note["step"], []).extend(pending)
                pending = []
    return steps


def samples_by_step(folder):
    return {
        step: sorted([int(i) for i in note["trained"]] for note in batches)
        for step, batches in micro_batches(folder).items()
    }


def reference(inputs, labels, seed, micro_batch_ids=None):
    """Returns the loss over these samples in one process, and the model with its gradients."""
    import torch

    torch.manual_seed(seed)
    model = torch.nn.ModuleDict({name: torch.nn.Linear(4, 3) for name in ("trunk", "rare")})
    scores, targets = [], []
    for ids in micro_batch_ids or [range(len(inputs))]:
        x = torch.from_numpy(inputs[list(ids)]).flatten(0, 1)
        branches = ["trunk", "rare"] if x.max() > 100 else ["trunk"]
        scores.append(sum(model[name](x.clamp_max(5)) for name in branches))
        targets.append(torch.from_numpy(labels[list(ids)]).flatten())
    loss = torch.nn.functional.cross_entropy(torch.cat(scores), torch.cat(targets))
    loss.backward()
    return loss.item(), model
