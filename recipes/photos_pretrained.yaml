# A new classifier for a directory of your own photos, on a frozen, pretrained ResNet-18
base: photos
model:
  name: resnet18.a1_in1k
  args: {width: null}
  pretrained: true
  freeze: [conv1, bn1, "layer*"]
data:
  image_size: 160
optim:
  lr: 0.01
trainer:
  max_epochs: 5
