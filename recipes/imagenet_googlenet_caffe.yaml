# GoogLeNet on ImageNet with Caffe's quick schedule: 60 epochs of polynomial decay
base: imagenet_googlenet
optim:
  schedule: polynomial
trainer:
  max_epochs: 60
