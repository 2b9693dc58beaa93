# dcnn_vgg16 on ImageNet for 90 epochs, with this package's training settings
model:
  name: dcnn_vgg16
  args:
    aux_logits: true
data:
  batch_size: 256
  image_size: 224
optim:
  lr: 0.1
  reference_batch_size: 256
  weight_decay: 1.0e-4
  schedule: cosine
  warmup_epochs: 5
trainer:
  max_epochs: 90
