# MC-512-3-4 on CIFAR-100, without augmentation
base: cifar10_maxout
data:
  dataset: cifar100
