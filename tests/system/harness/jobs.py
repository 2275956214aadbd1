"""Writes job files for the built-in trainer and for plain commands."""

import json

import numpy as np


def write_job(folder, **keys):
    """Writes a small job and its data: 240 images of 8x8 whose brightest quarter is their class."""
    folder.mkdir(exist_ok=True)
    if not (folder / "x.npy").exists():
        random = np.random.default_rng(0)
        labels = random.integers(0, 4, 240)
        images = random.integers(0, 128, (240, 8, 8), dtype=np.uint8)
        for image, label in zip(images, labels, strict=True):
            image[label // 2 * 4 :, label % 2 * 4 :][:4, :4] += 100
        np.save(folder / "x.npy", images)
        np.save(folder / "y.npy", labels)
    files = {"inputs": "x.npy", "targets": "y.npy"}
    job = {
        "name": "small",
        "model": {"kind": "mlp", "hidden": [16], "classes": 4},
        "data": {"train": files, "eval": files},
        "optimizer": {"lr": 0.01},
        "epochs": 2,
        "global_batch": 24,
        "micro_batch": 6,
        "checkpoint": {"dir": "out"},
    } | keys
    path = folder / "job.yaml"
    path.write_text("".join(f"{key}: {json.dumps(value)}\n" for key, value in job.items()))
    return path


def command_job(folder, *command, **keys):
    path = folder / "command.yaml"
    path.write_text(json.dumps({"command": command, **keys}))
    return path


def contents(folder):
    """Returns every file's bytes, to show that a command has changed nothing."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
