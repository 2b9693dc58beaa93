# The MNIST study's long run of its CNN
base: mnist_study_dcnn
model:
  name: cnn_mnist
