"""The reference workloads: float32, AdamW, and one micro-batch per trainer and step."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path

DATA = Path(__file__).resolve().parents[1] / "examples/data"
IMAGES = DATA / "train-images-idx3-ubyte.gz"
LABELS = DATA / "train-labels-idx1-ubyte.gz"
# Any text will do, and every Python has this one.
TEXT = Path(argparse.__file__)

TRAINERS = 2
MICRO_BATCH = {"mlp": 64, "cnn": 64, "gpt": 4, "wide": 4}
# The hidden layers of "wide", an mlp whose state has 1 GB with AdamW.
WIDE = [3184] * 9
LEARNING_RATE = 0.001


def write_job(folder: Path, kind: str, **keys: object) -> Path:
    """Writes the workload as a Lockstep job, whose checkpoints go into `folder` too."""
    images = {"inputs": str(IMAGES), "targets": str(LABELS)}
    job = {
        "model": {"kind": "mlp", "hidden": WIDE} if kind == "wide" else {"kind": kind},
        "data": {"train": {"text": str(TEXT)} if kind == "gpt" else images},
        "optimizer": {"kind": "adamw", "lr": LEARNING_RATE},
        "global_batch": TRAINERS * MICRO_BATCH[kind],
        "micro_batch": MICRO_BATCH[kind],
        **keys,
    }
    return write_keys(folder, job)


def write_keys(folder: Path, job: Mapping[str, object]) -> Path:
    path = folder / "job.yaml"
    path.write_text(json.dumps(job))
    return path
