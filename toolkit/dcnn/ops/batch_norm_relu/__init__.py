"""Fused batch normalization and ReLU."""
