"""Sweeps over recipes, and the status of their runs. Importing this package does not import torch."""
