"""Private names of PyTorch/XLA that libraries import all the same."""
