# The MNIST study's short CNN run with pooling and dropout
base: mnist_short_dcnn
model:
  name: cnn_mnist
  args:
    pool: 2
