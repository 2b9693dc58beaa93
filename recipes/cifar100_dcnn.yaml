# DC-128-4-3-2 on CIFAR-100, without augmentation
base: cifar10_dcnn
data:
  dataset: cifar100
