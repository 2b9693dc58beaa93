# cnn_vgg16 on ImageNet: the plain-convolution baseline for imagenet_dcnn
base: imagenet_dcnn
model:
  name: cnn_vgg16
