"""Attention over a list of blocks: `flex_attention`, packed sequences and jagged tensors."""
