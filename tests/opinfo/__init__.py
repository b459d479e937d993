"""Checks PyTorch's OpInfo database on the `xla` device against eager on the CPU: `python -m tests.opinfo --help`."""
