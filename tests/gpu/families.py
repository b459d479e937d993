"""Records a few ops of each family of lowerings, forward and backward, and compiles them for a described H100."""

import torch
import torch.nn.functional as F

import torch_xla
import torch_xla.core.xla_model as xm
from benchmarks import described_gpu, workloads
from torch_xla.debug import metrics


def fused_optimizers(x, _):
    x.grad = x.detach() * 2
    for optimizer in (torch.optim.AdamW, torch.optim.SGD):
        optimizer([x], 0.1, fused=True).step()
    return []


def with_barrier(x, _):
    xm.optimization_barrier_([y := x.sin()])
    return [y.half()]


def low_precision_products(x, _):
    a, one = x.detach().view(16, 32), torch.ones((), device="xla")
    bytes_, floats = a.to(torch.int8), a.to(torch.float8_e4m3fn)
    return [torch._int_mm(bytes_, bytes_.T), torch._scaled_mm(floats, floats.T, one, one, out_dtype=torch.bfloat16)]


# By the name of its file. Each takes float32 [2, 4, 8, 8], and indices below 4 of shape [2, 8, 8].
FAMILIES = {
    "activations": lambda x, _: [F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), x.softmax(1), F.softplus(x)],
    "attention": lambda x, i: [F.scaled_dot_product_attention(*[x.bfloat16()] * 3, i[:, None] > 0, 0.1)],
    "backend_ops": with_barrier,
    "bessel": lambda x, _: [torch.special.bessel_j0(x.detach()), torch.special.modified_bessel_k1(x.detach())],
    "binary": lambda x, i: [x.atan2(x + 1), x**x, x % 3, i // 3, i << 2, x.lerp(-x, 0.3)],
    "collectives": lambda x, _: [torch_xla._XLAC.collective("all_reduce", x.detach(), [0], 1, "sum")],
    "contractions": lambda x, _: [x @ x, F.linear(x, x[0, 0], x[0, 0, 0]), x[0, 0].half().addmm(*x[1, :2].half())],
    "convolution": lambda x, _: [F.conv2d(x, x[..., :3, :3], stride=2), F.conv_transpose2d(x[:, :2], x, groups=2)],
    "cross_entropy": lambda x, i: [F.cross_entropy(x, i, label_smoothing=0.1)],
    "ctc_loss": lambda x, i: [F.ctc_loss(x[0].log_softmax(2), i[0, :, :2] + 1, [4] * 8, [2] * 8)],
    "distributions": lambda x, _: [F.dropout(x), torch.randn_like(x), x[0, 0].exp().multinomial(2)],
    "embedding": lambda x, i: [F.embedding(i, x[0, 0]), F.embedding_bag(i[0], x[0, 0], mode="max")],
    "factories": lambda x, _: [torch.arange(5, device="xla"), torch.eye(3, device="xla"), torch.full_like(x, 2)],
    "fft": lambda x, _: [torch.fft.irfft2(torch.fft.rfft2(x)), torch.fft.fft(x).abs()],
    "grid_sampling": lambda x, _: [F.grid_sample(x, x[..., :2], align_corners=False)],
    "grouped_product": lambda x, i: [torch._grouped_mm(x.view(64, 8), x[0], i[0, 0, :4].cumsum(0).int())],
    "indexing": lambda x, i: [
        x[:, i],
        x.gather(1, i[:, None]),
        x.scatter_add(1, i[:, None], x[:, :1]),
        x.index_fill(1, i[0, 0], 0),
    ],
    "jacobi": lambda x, _: [torch.linalg.eigvalsh(x), torch.linalg.svdvals(x)],
    "linalg": lambda x, _: [torch.linalg.solve_triangular(x, x, upper=True), torch.linalg.cholesky_ex(x)[0]],
    "losses": lambda x, i: [F.nll_loss(x, i), F.huber_loss(x, -x)],
    "low_precision": low_precision_products,
    "lu": lambda x, _: [torch.linalg.solve(x, x + 1), torch.linalg.slogdet(x)[1]],
    "normalization": lambda x, _: [F.layer_norm(x, [8]), F.rms_norm(x, [8]), F.group_norm(x, 2), F.instance_norm(x)],
    "optimizers": fused_optimizers,
    "padding": lambda x, _: [F.pad(x, [1, 2, 2, 1], mode) for mode in ("constant", "reflect", "replicate")],
    "pooling": lambda x, _: [F.max_pool2d(x, 3, 2), F.avg_pool2d(x, 3, 2, 1), F.adaptive_max_pool2d(x, 3)],
    "qr": lambda x, _: list(torch.linalg.qr(x)),
    "recurrent": lambda x, _: [kind(8, 4).to("xla")(x[0])[0] for kind in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN)],
    "reductions": lambda x, i: [x.sum(1), x.var(), x.max(2)[0], x.logsumexp(0), i.all(), i.argmin(1)],
    "scan": lambda x, i: [x.cumsum(2), x.cummax(3)[0], x.logcumsumexp(1), i.cumprod(0)],
    "shape_ops": lambda x, _: [torch.cat([x, -x], 1), x.flip(2), x.roll(1, 3), x.tril(), x.unfold(3, 3, 2) * 2],
    "sorting": lambda x, i: [x.sort(2)[0], x.topk(3)[0], i.argsort(), torch.searchsorted(x[0, 0, 0], x[1] * 2)],
    "special": lambda x, _: [x.lgamma(), x.digamma(), x.erfinv(), torch.special.i0e(x)],
    "unary": lambda x, i: [x.tan(), x.asinh(), x.log1p(), x.round(), x.double().expm1(), ~i],
    "upsampling": lambda x, _: [F.interpolate(x, (5, 11), mode=mode) for mode in ("nearest", "bilinear", "bicubic")],
}
SMALL = {"n_layer": 1, "num_hidden_layers": 1, "depths": [1, 1, 1, 1], "intermediate_size": 256}


def module_of_family(name):
    x, index = torch.randn(2, 4, 8, 8).to("xla").requires_grad_(), torch.randint(4, (2, 8, 8)).to("xla")
    results = FAMILIES[name](x, index)
    if losses := [result.sum() for result in results if result.requires_grad]:
        sum(losses).backward()
    return torch_xla._XLAC.pending_module()


def module_of_workload(name):
    whole = workloads.transformers_model
    depth = {"gpt2-124m": ["n_layer"], "resnet-50": ["depths"]}.get(name, ["num_hidden_layers", "intermediate_size"])
    workloads.transformers_model = lambda kind, **config: whole(kind, **config | {key: SMALL[key] for key in depth})
    try:
        return described_gpu.module_of(workloads.TrainingStep(name, "xla", autocast=True, batch_multiplier=0))
    finally:
        workloads.transformers_model = whole


def compiled(name):
    """What XLA makes of a family or a workload. Nothing may fall back."""
    metrics.clear_all()
    module = (module_of_family if name in FAMILIES else module_of_workload)(name)
    assert not metrics.executed_fallback_ops()
    return module, described_gpu.compile_module(module)
