# MC-512-3-4 on CIFAR-10, with shifts and horizontal flips
base: cifar10_maxout
data:
  shift: 4
  mirror: true
