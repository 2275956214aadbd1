# A perceptron on Fashion-MNIST, with SGD. `./dev data` puts the files in data/.
name: fashion-mlp
model: {kind: mlp, hidden: [512, 256], batch_norm: true}
data:
  train: {inputs: data/train-images-idx3-ubyte.gz, targets: data/train-labels-idx1-ubyte.gz}
  eval: {inputs: data/t10k-images-idx3-ubyte.gz, targets: data/t10k-labels-idx1-ubyte.gz}
optimizer: {kind: sgd, lr: 0.05, momentum: 0.9, nesterov: true}
schedule: {kind: cosine}
epochs: 3
global_batch: 128
micro_batch: 32
