"""Checkpointing, saving and small helpers."""
