"""The platform that runs the programs, its devices, and this process's rank."""

from torch_xla._src.runtime.platform import (
    addressable_runtime_device_count,
    device_type,
    get_num_cached_compilation_graph,
    global_runtime_device_attributes,
    global_runtime_device_count,
    initialize_cache,
    set_device_type,
)
from torch_xla._src.runtime.plugins import host_index
from torch_xla._src.runtime.world import (
    global_ordinal,
    is_spmd,
    local_ordinal,
    local_process_count,
    process_count,
    process_index,
    use_spmd,
    world_size,
)
from torch_xla._src.util import publish as _publish

__all__ = [
    "addressable_runtime_device_count",
    "device_type",
    "get_num_cached_compilation_graph",
    "global_ordinal",
    "global_runtime_device_attributes",
    "global_runtime_device_count",
    "host_index",
    "initialize_cache",
    "is_spmd",
    "local_ordinal",
    "local_process_count",
    "process_count",
    "process_index",
    "set_device_type",
    "use_spmd",
    "world_size",
]

_publish(__name__)
