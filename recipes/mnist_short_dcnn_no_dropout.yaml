# The MNIST study's short DCNN run with pooling and no dropout
base: mnist_short_dcnn
model:
  args:
    drop_rate: 0.0
