# googlenet_bn with auxiliary losses on a small set of photos at 64 pixels
model:
  name: googlenet_bn
  args:
    aux_logits: true
data:
  batch_size: 50
  image_size: 64
  min_area: 0.35
optim:
  lr: 0.02
  weight_decay: 5.0e-4
  warmup_epochs: 1
trainer:
  max_epochs: 12
