"""The `nn.Module` layers from which the models are built."""
