"""Helpers for tests of custom autograd functions."""

import torch


def was_computed_by(tensor, function):
    """Return whether `tensor` is an output of the `torch.autograd.Function` subclass `function`."""
    return isinstance(tensor.grad_fn, function._backward_cls)


def compute_second_derivatives(module, x):
    """Differentiate the squared norm of an input gradient with respect to `x` and the parameters."""
    (x_grad,) = torch.autograd.grad(module(x.requires_grad_()).pow(3).sum(), x, create_graph=True)
    return torch.autograd.grad(x_grad.square().sum(), (x, *module.parameters()))
