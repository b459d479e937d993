"""The `xla` backend of `torch.distributed`, and the init method `xla://`. `import torch` registers both."""

from torch_xla._src.cluster import process_group as _process_group
from torch_xla._src.cluster.process_group import ProcessGroupXla as ProcessGroupXla
from torch_xla._src.util import publish as _publish

_publish(__name__, _process_group)
