"""Saving with one file per storage, so that the host holds only one at a time."""

from torch_xla._src.data.serialization import TensorReference, load, save
from torch_xla._src.util import publish as _publish

__all__ = ["TensorReference", "load", "save"]

_publish(__name__)
