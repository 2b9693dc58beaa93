# A small DCNN on 5,000 real digits, in seconds and with no download
model:
  name: dcnn_mnist
  args:
    blocks: [DC-8-6-5-2, DC-16-4-3-2]
data:
  dataset: digits
  batch_size: 50
  shift: 2
optim:
  name: adam
  lr: 0.003
  weight_decay: 1.0e-5
  warmup_epochs: 0.5
trainer:
  max_epochs: 6
  devices: 1
