"""Export. Not supported; `xla_model.get_stablehlo` gives the pending graph."""

from torch_xla._unsupported import unsupported

__getattr__ = unsupported(
    __name__,
    export="exported_program_to_stablehlo save_as_stablehlo save_torch_model_as_stablehlo "
    "StableHLOGraphModule StableHLOExportOptions",
)
