# DC-128-4-3-2 on CIFAR-100, with shifts and horizontal flips
base: cifar10_dcnn_augmented
data:
  dataset: cifar100
