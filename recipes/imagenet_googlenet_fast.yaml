# googlenet_bn on ImageNet in 32 epochs with progressive resizing, after ffcv-imagenet's recipe
model:
  name: googlenet_bn
  args:
    drop_rate: 0.2
data:
  batch_size: 1024
  image_size: 256  # for validation only; add the horizontal flip with `dcnn evaluate --crops 2`
  train_sizes: [[0, 160], [26, 192]]
  label_smoothing: 0.1
optim:
  lr: 0.5
  reference_batch_size: 1024
  weight_decay: 5.0e-5
  schedule: triangular
  peak: 0.0625
trainer:
  max_epochs: 32
