# maxout_vgg16 on ImageNet: the maxout baseline for imagenet_dcnn
base: imagenet_dcnn
model:
  name: maxout_vgg16
