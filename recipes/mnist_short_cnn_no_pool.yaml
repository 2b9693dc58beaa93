# The MNIST study's short CNN run with neither pooling nor dropout
base: mnist_study_cnn
model:
  args:
    drop_rate: 0.0
data:
  batch_size: 100
trainer:
  max_epochs: 9
