"""The workings of `torch_xla.stablehlo`."""
