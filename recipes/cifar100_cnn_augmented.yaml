# C-128-3 on CIFAR-100, with shifts and horizontal flips
base: cifar10_cnn_augmented
data:
  dataset: cifar100
