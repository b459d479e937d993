"""What `torch.compile(backend="openxla")` calls. Not supported."""

from torch_xla._unsupported import unsupported

__getattr__ = unsupported(__name__, the_openxla_compiler="extract_compiled_graph")
