# The MNIST study's short DCNN run with neither pooling nor dropout
base: mnist_short_cnn_no_pool
model:
  name: dcnn_mnist
  args:
    blocks: [DC-2-6-5-1, DC-4-6-5-1]
