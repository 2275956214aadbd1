name: "small"
model: {"kind": "mlp", "hidden": [4], "classes": 4, "batch_norm": true}
data: {"train": {"inputs": "x.npy", "targets": "y.npy"}, "eval": {"inputs": "x.npy", "targets": "y.npy"}}
optimizer: {"lr": 0.01}
epochs: 2
global_batch: 24
micro_batch: 6
checkpoint: {"dir": "out"}
max_steps: 3
