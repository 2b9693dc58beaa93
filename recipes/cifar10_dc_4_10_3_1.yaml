# The parameter-efficiency study: DC-4-10-3-1, with no more weights than the CNN
base: cifar10_dcnn
model:
  args:
    block: DC-4-10-3-1
