"""Stop signals and requeueing. Importing this package does not import torch."""
