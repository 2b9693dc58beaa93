# GoogLeNet on ImageNet with the paper's schedule: 4% lower learning rate every 8 epochs
model:
  name: googlenet
  args:
    aux_logits: true
data:
  batch_size: 128
  image_size: 224
  normalize: mean_rgb
  std: 0.00392  # 1/255: the initial weights assume Caffe's pixel scale
optim:
  lr: 0.01  # Caffe's learning rate and batch size; the paper gives neither
  reference_batch_size: 32
  warmup_epochs: 1
  weight_decay: 2.0e-4
  schedule: exponential
averaging:
  kind: mean
  start: 0.9
trainer:
  max_epochs: 250
