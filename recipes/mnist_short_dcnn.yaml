# The MNIST study's short DCNN run with pooling and dropout
base: mnist_study_dcnn
trainer:
  max_epochs: 10
