# The depth study: only stage 1 is doubly convolutional
base: cifar10_dcnn
model:
  args:
    double_stages: [1]
