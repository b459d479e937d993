"""Training steps on the `xla` device, timed beside eager PyTorch and Inductor. Run `python -m benchmarks`."""
