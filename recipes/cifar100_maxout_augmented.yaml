# MC-512-3-4 on CIFAR-100, with shifts and horizontal flips
base: cifar10_maxout_augmented
data:
  dataset: cifar100
