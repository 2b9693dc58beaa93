# DC-128-4-3-2 on CIFAR-10, with shifts and horizontal flips
base: cifar10_dcnn
data:
  shift: 4
  mirror: true
