# The MNIST study's short CNN run with pooling and no dropout
base: mnist_short_cnn
model:
  args:
    drop_rate: 0.0
