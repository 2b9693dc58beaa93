# The DCNN paper's CIFAR-10 run of C-128-3, without augmentation
base: cifar10_dcnn
model:
  name: cnn_cifar
optim:
  decay: 0.5
