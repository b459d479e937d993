"""`mark_composites`, which makes parts of a model composites."""
