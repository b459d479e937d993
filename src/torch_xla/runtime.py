"""The platform that runs the programs, its devices, and this process's rank."""

from torch_xla._src.runtime.platform import addressable_runtime_device_count as addressable_runtime_device_count
from torch_xla._src.runtime.platform import device_type as device_type
from torch_xla._src.runtime.platform import get_num_cached_compilation_graph as get_num_cached_compilation_graph
from torch_xla._src.runtime.platform import global_runtime_device_attributes as global_runtime_device_attributes
from torch_xla._src.runtime.platform import global_runtime_device_count as global_runtime_device_count
from torch_xla._src.runtime.platform import initialize_cache as initialize_cache
from torch_xla._src.runtime.platform import set_device_type as set_device_type
from torch_xla._src.runtime.plugins import host_index as host_index
from torch_xla._src.runtime.world import global_ordinal as global_ordinal
from torch_xla._src.runtime.world import is_spmd as is_spmd
from torch_xla._src.runtime.world import local_ordinal as local_ordinal
from torch_xla._src.runtime.world import local_process_count as local_process_count
from torch_xla._src.runtime.world import process_count as process_count
from torch_xla._src.runtime.world import process_index as process_index
from torch_xla._src.runtime.world import use_spmd as use_spmd
from torch_xla._src.runtime.world import world_size as world_size
