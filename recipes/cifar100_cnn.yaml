# C-128-3 on CIFAR-100, without augmentation
base: cifar10_cnn
data:
  dataset: cifar100
