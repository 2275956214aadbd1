# A small language model on the bytes of any file: --set data.train.text=/path/to/your.txt
name: text-gpt
model: {kind: gpt, dropout: 0.1}
data:
  train: {text: ../README.md}
optimizer: {kind: adamw, lr: 1e-3, betas: [0.9, 0.95], weight_decay: 0.1}
schedule: {kind: cosine, warmup_steps: 20, min_lr: 1e-4}
clip_grad_norm: 1.0
max_steps: 200
global_batch: 8
micro_batch: 4
