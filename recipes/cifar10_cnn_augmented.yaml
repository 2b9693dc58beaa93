# C-128-3 on CIFAR-10, with shifts and horizontal flips
base: cifar10_cnn
data:
  shift: 4
  mirror: true
