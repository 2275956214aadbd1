# Two convolutions on Fashion-MNIST. `./dev data` puts the files in data/.
name: fashion-cnn
model: {kind: cnn, dropout: 0.2}
data:
  train: {inputs: data/train-images-idx3-ubyte.gz, targets: data/train-labels-idx1-ubyte.gz}
  eval: {inputs: data/t10k-images-idx3-ubyte.gz, targets: data/t10k-labels-idx1-ubyte.gz}
optimizer: {kind: adamw, lr: 0.003}
schedule: {kind: cosine, warmup_steps: 100}
epochs: 6
global_batch: 128
micro_batch: 64
checkpoint: {every_steps: 500}
