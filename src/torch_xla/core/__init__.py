"""The names that programs import from `torch_xla.core`."""
