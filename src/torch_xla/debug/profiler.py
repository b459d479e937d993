"""Profiling. Not supported; `torch_xla.debug.metrics` gives counts and times."""

from torch_xla._unsupported import unsupported

__getattr__ = unsupported(
    __name__, profiling="start_server Trace StepTrace trace trace_detached start_trace stop_trace"
)
