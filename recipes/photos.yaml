# A small DCNN for a directory of your own photos, sized for a laptop
model:
  name: dcnn_vgg11
  args: {width: 0.25, drop_rate: 0.2}
data:
  batch_size: 16
  image_size: 64
  min_area: 0.35
  label_smoothing: 0.1
optim:
  name: adamw
  lr: 0.002
  weight_decay: 0.05
  warmup_epochs: 1
trainer:
  max_epochs: 20
  devices: 1
