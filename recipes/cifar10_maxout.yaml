# The DCNN paper's CIFAR-10 run of MC-512-3-4, without augmentation
base: cifar10_dcnn
model:
  name: maxout_cifar
