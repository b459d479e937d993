"""Export to StableHLO: a model, or a whole training step."""

from torch_xla._src.export import api as _api
from torch_xla._src.export.api import *  # noqa: F403
from torch_xla._src.util import publish as _publish

_publish(__name__, _api)
