"""Narrow versions of dcnn's models, with random weights so that every layer affects the output."""

import timm
import torch
from torch import nn

# One model for each family and kind of layer.
REPRESENTATIVE_MODELS = [
    "dcnn_vgg11",
    "maxout_cifar",
    "dcnn_mnist",
    "cnn_mnist",
    "googlenet",
    "googlenet_naive",
    "dcnn_googlenet",
]


def create_small_model(name, **args):
    torch.manual_seed(0)
    return randomize_weights(timm.create_model(name, **{"width": 1 if "mnist" in name else 1 / 16, **args}))


@torch.no_grad()
def randomize_weights(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight.uniform_(0.5, 1.5).mul_(torch.randn_like(module.weight).add(1.5).sign())
            module.bias.normal_(0.1, 0.1)
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.5, 1.5)
        elif isinstance(module, nn.Linear):
            module.reset_parameters()
    return model


def make_images(model, batch_size=2, size=None):
    size = size or (28 if model.in_chans == 1 else 32)
    return torch.randn(batch_size, model.in_chans, size, size)
