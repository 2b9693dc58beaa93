# The network, loss and callback of custom_training.py, on 5,000 digits that need no download
imports: [custom_training.py]
model:
  name: small_dcnn
  args:
    width: 16
  loss:
    class_path: custom_training.FocalLoss
data:
  dataset: digits
  batch_size: 50
optim:
  name: adam
  lr: 0.01
trainer:
  max_epochs: 3
  callbacks:
    - class_path: custom_training.GammaScheduler
      init_args:
        max_gamma: 2.0
