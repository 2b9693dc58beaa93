# CIFAR-10 with weights shared over 90-degree rotations instead of translations
base: cifar10_dcnn
model:
  args:
    block: RC-128-3-4
