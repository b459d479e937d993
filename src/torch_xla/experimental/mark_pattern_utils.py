"""Makes the code between two calls a composite."""

from torch_xla._src.composites import builder as _builder
from torch_xla._src.composites.builder import *  # noqa: F403
from torch_xla._src.util import publish as _publish

_publish(__name__, _builder)
