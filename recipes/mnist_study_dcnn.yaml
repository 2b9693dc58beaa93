# The MNIST study's long run of its 360-weight DCNN: 100 epochs at a constant learning rate
model:
  name: dcnn_mnist
data:
  dataset: mnist
  batch_size: 200
optim:
  name: adam
  lr: 0.001
  schedule: constant
  weight_decay: 1.0e-5
averaging:
  kind: none
trainer:
  max_epochs: 100
  devices: 1
