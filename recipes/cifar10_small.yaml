# A 16-channel DCNN on CIFAR-10 for four epochs, small enough for one CPU core
model:
  name: dcnn_cifar
  args:
    width: 0.125
    stage_drop_rate: 0.0
data:
  dataset: cifar10
  batch_size: 100
  shift: 2
  mirror: true
optim:
  lr: 0.1
  nesterov: true
  weight_decay: 5.0e-4
  schedule: triangular
trainer:
  max_epochs: 4
  devices: 1
