# The parameter-efficiency study: DC-16-6-3-1, with no more weights than the CNN
base: cifar10_dcnn
model:
  args:
    block: DC-16-6-3-1
