# The DCNN paper's CIFAR-10 run of DC-128-4-3-2, without augmentation
model:
  name: dcnn_cifar
data:
  dataset: cifar10
  batch_size: 200
  normalize: mean_image
optim:
  name: adadelta
  lr: 1.0
  weight_decay: 0.0
  schedule: step
  decay: 0.7
  milestones: [60, 80, 100, 110, 120, 130, 140]  # not from the paper, whose schedule follows the test error
trainer:
  max_epochs: 150
  devices: 1
