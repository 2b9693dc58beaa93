# Fine-tune a pretrained ResNet-18 and its classifier, with double convolutions after the stem
model:
  name: resnet18.a1_in1k
  init: resnet18.a1_in1k
  convert:
    exclude: [conv1]
data:
  batch_size: 25
  image_size: 128
  min_area: 0.35
optim:
  name: adamw
  lr: 0.001
  warmup_epochs: 0.1
trainer:
  max_epochs: 1
