# The paths lead to the worker's current folder, so the database's jobs run wherever this is copied.
name: paused
model: {kind: mlp, hidden: [4], classes: 4}
data:
  train: {inputs: /proc/self/cwd/x.npy, targets: /proc/self/cwd/y.npy}
optimizer: {kind: sgd, lr: 0.01, momentum: 0.9}
max_steps: 300
global_batch: 8
workers: {max: 1}
checkpoint: {dir: /proc/self/cwd/out, every_steps: 0}
