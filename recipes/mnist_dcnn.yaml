# The MNIST study's 360-weight DCNN, with our own training
model:
  name: dcnn_mnist
  args:
    drop_rate: 0.15
data:
  dataset: mnist
  batch_size: 200
  shift: 2
optim:
  lr: 0.1
  nesterov: true
  weight_decay: 2.0e-4
  warmup_epochs: 1
trainer:
  max_epochs: 30
  devices: 1
