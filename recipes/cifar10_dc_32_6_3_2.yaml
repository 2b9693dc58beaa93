# The parameter-efficiency study: DC-32-6-3-2, with no more weights than the CNN
base: cifar10_dcnn
model:
  args:
    block: DC-32-6-3-2
