"""The backend behind `torch.compile(backend="openxla")`."""

from torch_xla._src import dynamo as _dynamo
from torch_xla._src.dynamo import *  # noqa: F403
from torch_xla._src.util import publish as _publish

_publish(__name__, _dynamo)
