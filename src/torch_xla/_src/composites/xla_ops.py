"""The ops of `torch.ops.xla`, which are PyTorch/XLA's."""

import torch

from torch_xla._src.composites import marker_kernels, quantized

XLA_LIB = torch.library.Library("xla", "FRAGMENT")  # Vendors define their own ops through it.


def define() -> None:
    """Programs name these after a bare import."""
    kernels = {
        "mark_tensor(Tensor x, str name, int pos, str id, bool is_input, Any? attr=None)": marker_kernels.mark_tensor,
        # Every buffer that nothing else holds is donated anyway.
        "dynamo_set_buffer_donor_(Tensor(a) t, bool should_donate)": lambda t, should_donate: t,
        "quantized_matmul(Tensor x, Tensor w, Tensor scale, Tensor? zero_point=None, int block_size=-1, "
        "bool int4_weight=False, bool quantize_activation=False)": quantized.quantized_matmul,
    }
    for schema, kernel in kernels.items():
        name = XLA_LIB.define(f"{schema} -> Tensor{'(a)' * ('(a)' in schema)}")
        XLA_LIB.impl(name, kernel, "CompositeImplicitAutograd")
