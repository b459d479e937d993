"""The steps that programs are made of. Each takes the draft and a value, and returns the code of its result.

A step must have one right answer: no scatter to one place twice, and no write that overlaps its source. Where PyTorch
leaves the choice among ties open, the CPU sorts stably, so both tiers must give the very same indices.
"""

import math

import torch

from tests.programs.draft import FLOATS, INTEGERS, MAX_ELEMENTS, MAX_RANK, require

WEIGHTS = {}


def step(weight):
    def register(function):
        WEIGHTS[function] = weight
        return function

    return register


# Pointwise ops


@step(6)
def exact_unary(d, x):
    return d.pick(
        *(f"{x}.{name}()" for name in ("neg", "abs", "relu", "square", "sign", "floor", "ceil", "round", "trunc")),
        f"{x}.clamp(-1, 2)",
        f"{x}.clamp(min=0)",
        f"{x}.nan_to_num(0.5, 8, -8)",
        f"{x}.clone()",
    )


@step(8)
def function(d, x):
    x = d.floating(x)
    methods = ("exp", "expm1", "sin", "cos", "tanh", "sigmoid", "erf", "atan", "reciprocal", "log", "sqrt")
    activations = ("gelu", "silu", "softplus", "elu", "leaky_relu", "hardswish", "logsigmoid", "mish")
    if x.requires_grad and x.isnan().any():  # Eager's vector and scalar code differ on hardswish's gradient there.
        activations = tuple(name for name in activations if name != "hardswish")
    return d.pick(
        *(f"{x}.{name}()" for name in methods),
        *(f"{x}.abs().{name}()" for name in ("log", "log1p", "sqrt", "rsqrt")),
        *(f"F.{name}({x})" for name in activations),
        f"F.gelu({x}, approximate='tanh')",
        f"{x}.pow({d.pick(3, -1, 0.5, 1.5)})",
        f"{x}.exp().log()",
    )


@step(5)
def with_number(d, x):
    number = d.pick(0, 1, 2, -3, 0.5)
    return d.pick(f"{x} * 0.7", f"{x} * 0.7", f"{x} * {number}", f"{x} + {number}", f"{number} - {x}", f"{x} / 3")


@step(10)
def binary(d, x):
    y = d.partner(x)
    return d.pick(
        *(f"{x} {operator} {y}" for operator in "++--**/"),
        f"torch.{d.pick('maximum', 'minimum')}({x}, {y})",
        f"{x} * {x} - {y} * {y}",
        f"{x} * {y} + {d.partner(x)}",
    )


@step(2)
def compound(d, x):
    x = d.floating(x)
    y, z = d.like(x), d.like(x)
    return d.pick(
        f"torch.add({x}, {y}, alpha=0.5)",
        f"torch.addcmul({x}, {y}, {z}, value=0.5)",
        f"torch.lerp({x}, {y}, 0.25)",
        f"torch.{d.pick('atan2', 'hypot', 'logaddexp')}({x}, {y})",
    )


@step(3)
def integer_arithmetic(d, x):
    require(not x.is_floating_point())
    y, divisor = d.like(x), d.pick(2, 3, 7, -4)
    return d.pick(
        *(f"{x} {operator} {y}" for operator in ("&", "|", "^", "==", "!=")),
        *(f"{x} {operator} {divisor}" for operator in ("//", "%")),
        f"{x}.fmod({divisor})",
        f"{x} {d.pick('<<', '>>')} 2",
        f"~{x}",
    )


@step(2)
def comparison(d, x):
    return d.pick(f"{x} {d.pick('<', '<=', '>', '>=')} {d.partner(x)}", f"{x}.{d.pick('isnan', 'isfinite')}()")


@step(4)
def masking(d, x):
    mask = d.mask(x)
    return d.pick(
        f"torch.where({mask}, {x}, {d.partner(x)})",
        f"{x}.masked_fill({mask}, {d.pick(0, 2, '-torch.inf' if d.special else -100)})",
        f"{x} * {mask}",
        f"{x}.{d.pick('tril', 'triu')}({d.pick(-1, 0, 1)})",
    )


@step(4)
def cast(d, x):
    if d.chance(0.15):
        return f"({x}.detach() * {d.pick(1, 300)}).to(torch.{d.pick('float8_e4m3fn', 'float8_e5m2')}).float()"
    dtype = d.pick(*FLOATS, *FLOATS, *INTEGERS, torch.bool)
    if dtype in INTEGERS and x.is_floating_point():
        return f"({x}.detach() * {d.pick(1, 1, 2.0**30)}).to({dtype})"
    return f"{x}.to({dtype})"


# Reductions, scans and sorting


@step(7)
def reduction(d, x):
    name = d.pick("sum", "sum", "sum", "mean", "amax", "amin", "logsumexp", "var", "std", "any", "all", "nansum")
    arguments = f"dim={d.dims(x)}, keepdim={d.chance(0.5)}"
    return d.pick(*[f"{x}.{name}({arguments})"] * 6, f"torch.linalg.vector_norm({x}, {d.pick(1, 2)}, {arguments})")


@step(4)
def sum_of_products(d, x):
    other = d.pick(d.like, d.partner)(x) if d.chance(0.7) else x
    return f"({x} * {other}).sum({d.dims(x)})"


@step(2)
def selection(d, x):
    dim = d.dim(x)
    return d.pick(
        f"{x}.{d.pick('argmax', 'argmin')}({dim})",
        f"{x}.{d.pick('max', 'min')}({dim}).{d.pick('values', 'indices')}",
        f"{x}.count_nonzero({dim})",
    )


@step(4)
def against_own_extreme(d, x):
    """These are exactly zero, or true, somewhere, provided that a tensor has the same value in all of its uses."""
    if d.chance(0.5):
        x = d.let(f"{x} * 0.7")
    least, most = (f"{x}.{name}({d.dim(x)}, keepdim=True)" for name in ("amin", "amax"))
    return d.pick(f"{x} - {most}", f"({x} - {least}).sqrt()", f"{x} == {most}", f"({x} - {most}).exp()")


@step(2)
def scan(d, x):
    dim = d.dim(x)
    products = [f"{x}.cumprod({dim})", f"{x}.prod({dim})"] * (x.shape[dim] <= 8)
    return d.pick(*[f"{x}.cumsum({dim})"] * 3, f"{x}.cummax({dim}).values", f"{x}.logcumsumexp({dim})", *products)


@step(2)
def sorting(d, x):
    dim = d.dim(x)
    k = d.rng.randint(1, min(5, max(1, x.shape[dim])))
    return d.pick(
        f"{x}.sort(dim={dim}, descending={d.chance(0.5)}, stable=True).{d.pick('values', 'indices')}",
        f"{x}.detach().topk({k}, {dim}, largest={d.chance(0.5)}).values",
        f"{x}.detach().contiguous().{d.pick(f'kthvalue({k}, {dim})', f'median({dim})')}.values",
    )


@step(2)
def ties(d, x):
    dim = d.dim(x)
    require(x.shape[dim] and x.dtype != torch.bool)
    x = d.let(d.pick(f"{x}.detach()", f"{x}.detach().bfloat16()", f"{x}.detach().float().round()"))
    size, descending = x.shape[dim], d.chance(0.5)
    k = d.rng.randint(1, min(size, d.pick(4, 100)))

    def places(first, count, descending=False):
        return f"{x}.argsort(dim={dim}, descending={descending}, stable=True).narrow({dim}, {first}, {count})"

    forms = [
        (f"topk({k}, {dim}, largest={descending}, sorted={d.chance(0.8)})", places(0, k, descending)),
        (f"sort({dim}, descending={descending})", places(0, size, descending)),
        (f"kthvalue({k}, {dim}, True)", places(k - 1, 1)),
    ]
    if not x.isnan().any():
        last = f"{size - 1} - {x}.eq({x}.mode({dim}, True).values).flip({dim}).byte().argmax({dim}, True)"
        forms += [(f"median({dim}, True)", places((size - 1) // 2, 1)), (f"mode({dim}, True)", last)]
    ours, stable = d.pick(*forms)
    return f"({x}.{ours}.indices if device == 'xla' else {stable}).contiguous()"


# Layers


def weight(d, x, *shape, fan_in=1):
    return d.input(shape, x.dtype, **({"scale": round(fan_in**-0.5, 3)} if fan_in > 4 else {}))


def width(d, rows):
    """A number of columns that keeps the result within the limit."""
    return min(d.pick(1, 3, 8, 17, 64), max(1, MAX_ELEMENTS // max(1, rows)))


@step(6)
def matmul(d, x):
    require(x.ndim)
    *batch, k = x.shape
    n = width(d, max(k, math.prod(batch)))
    match d.pick("right", "left", "batched", "gram", "linear", "linear", "vector"):
        case "right":
            return f"{x} @ {weight(d, x, k, n, fan_in=k)}"
        case "left":
            return f"{weight(d, x, n, k, fan_in=k)} @ {x}.mT"
        case "batched":
            return f"{x} @ {weight(d, x, *batch[:-1], k, n, fan_in=k)}"
        case "gram":
            require(batch and math.prod(batch) * batch[-1] <= MAX_ELEMENTS)
            return f"{x} @ {d.pick(x, d.like(x))}.mT"
        case "linear":
            return f"F.linear({x}, {weight(d, x, n, k, fan_in=k)}, {weight(d, x, n) if d.chance(0.7) else None})"
        case "vector":
            return f"{x} @ {weight(d, x, k, fan_in=k)}"


@step(4)
def reduced_matmul(d, x):
    """XLA hands a product, the pointwise ops after it and their sum to a library, as one fusion."""
    require(x.ndim > 1)
    x = d.floating(x)
    if x.shape[-1] > x.shape[-2]:
        x = d.let(f"{x}.mT.contiguous()")
    matrix = weight(d, x, d.pick(2, 3, 4), x.shape[-1])
    product = d.pick(f"({matrix} @ {x}.mT)", f"({matrix}[:, None] * {x}.unsqueeze(-3)).sum(-1)", f"({x} @ {matrix}.T)")
    mapped = f"{d.let(product)}.{d.pick('square', 'square', 'abs', 'tanh')}()"
    return f"{mapped}.{d.pick('sum', 'sum', 'amax')}({d.pick(-2, -2, -1)})"


@step(2)
def scaled_matmul(d, x):
    x = d.with_rank(x, d.pick(2, 3))
    *batch, m, k = x.shape
    n = width(d, max(k, m) * math.prod(batch))
    bias, other = weight(d, x, *d.pick((n,), (m, n))), weight(d, x, *batch, k, n, fan_in=k)
    scales = d.pick("", ", alpha=0.125", ", beta=0.5, alpha=3", ", beta=0")
    return f"torch.{'baddbmm' if batch else 'addmm'}({bias}, {x}, {other}{scales})"


@step(2)
def einsum(d, x):
    require(x.ndim)
    sizes = dict(zip("abcdefgh", x.shape, strict=False))
    left = "".join(sizes)
    shared = d.rng.sample(left, d.rng.randint(1, min(3, x.ndim)))
    sizes["z"] = d.pick(1, 2, 5)
    right = "".join(d.rng.sample([*shared, "z"], len(shared) + 1))
    kept = [letter for letter in sizes if d.chance(0.3 if letter in shared else 0.9)]
    other = d.input([sizes[letter] for letter in right], x.dtype)
    # Eager's strides are an accident of its batched product, and would decide whether a later `reshape` is a view.
    return f"torch.einsum('{left},{right}->{''.join(d.rng.sample(kept, len(kept)))}', {x}, {other}).contiguous()"


@step(3)
def convolution(d, x):
    spatial = d.pick(1, 2, 2, 2, 3)
    x = d.with_rank(x, spatial + 2)
    channels, transposed = x.shape[1], d.chance(0.25)
    require(channels <= 128 and x.numel() // channels <= 100_000)
    groups = d.pick(1, 1, channels, math.gcd(channels, 2))
    outputs = groups * d.pick(1, 2) if groups > 2 else groups * d.pick(1, 3, 4)
    kernel = [d.pick(1, 2, 3, 3) for _ in range(spatial)]
    shape = (channels, outputs // groups) if transposed else (outputs, channels // groups)
    filters = weight(d, x, *shape, *kernel, fan_in=channels // groups * math.prod(kernel))
    require(filters.isfinite().all())  # Whether the zeros of padding and strides multiply them is unspecified.
    bias = weight(d, x, outputs) if d.chance(0.6) else None
    options = f"stride={d.pick(1, 1, 2)}, padding={d.pick(0, 1)}, dilation={d.pick(1, 1, 2)}, groups={groups}"
    return f"F.conv{'_transpose' * transposed}{spatial}d({x}, {filters}, {bias}, {options})"


@step(1)
def recurrence(d, x):
    x, kind = d.with_rank(x, 3), d.pick("lstm", "gru", "rnn_tanh")
    (steps, batch, features), size = x.shape, d.pick(3, 17)
    require(steps <= 40 and batch * steps <= 4000)
    rows = size * {"lstm": 4, "gru": 3}.get(kind, 1)
    # With a projection eager does not call oneDNN, which has no float64.
    sizes, projections = ((2, size), [(2, size)]) if kind == "lstm" else ((size,), [])
    shapes = (rows, features), (rows, sizes[0]), (rows,), (rows,), *projections
    parameters = ", ".join(str(weight(d, x, *shape, fan_in=shape[-1])) for shape in shapes)
    states = ", ".join(str(weight(d, x, 1, batch, each)) for each in sizes)
    return f"torch.{kind}({x}, ({states}), [{parameters}], True, 1, 0.0, True, False, False)[{d.pick(0, 0, 1)}]"


@step(1)
def experts(d, x):
    x, count = d.with_rank(x, 2), d.pick(1, 3, 8)
    rows, features = x.shape
    matrices = weight(d, x, count, d.pick(8, 24), features, fan_in=features)
    ends = [*sorted(d.rng.randint(0, rows) for _ in range(count - 1)), rows]
    offsets = f"torch.tensor({ends}, dtype=torch.int32, device=device)"
    return f"torch._grouped_mm({x}.contiguous(), {matrices}.mT, {offsets}).contiguous()"


@step(3)
def pooling(d, x):
    spatial = d.pick(1, 2, 2, 3)
    x = d.with_rank(x, spatial + 2)
    window = f"{d.pick(2, 3)}, {d.pick(1, 2)}, {d.pick(0, 1)}, ceil_mode={d.chance(0.3)}"
    linear = ("linear", "bilinear", "trilinear")[spatial - 1]
    return d.pick(
        f"F.max_pool{spatial}d({x}, {window})",
        f"F.max_pool{spatial}d({x}, {window})",
        f"F.avg_pool{spatial}d({x}, {window}, count_include_pad={d.chance(0.5)})",
        f"F.adaptive_{d.pick('avg', 'max')}_pool{spatial}d({x}, {d.pick(1, 2, 3)})",
        f"F.interpolate({x}, scale_factor=2, mode='{d.pick('nearest', linear)}')",
    )


@step(4)
def normalization(d, x):
    require(x.ndim and x.numel())
    x, kind = d.floating(x), d.pick("layer", "layer", "rms", "batch", "frozen batch", "group")
    require(x.ndim > 1 or kind in ("layer", "rms"))
    shape = x.shape[-d.pick(1, 1, 2) :] if kind in ("layer", "rms") else x.shape[1:2]

    def parameter():
        return weight(d, x, *shape) if d.chance(0.7) else None

    match kind:
        case "layer":
            return f"F.layer_norm({x}, {shape}, {parameter()}, {parameter()})"
        case "rms":
            return f"F.rms_norm({x}, {shape}, {parameter()}, 1e-6)"
        case "batch":
            return f"F.batch_norm({x}, None, None, {parameter()}, {parameter()}, training=True)"
        case "frozen batch":
            mean, variance = (f"{weight(d, x, *shape)}.detach()" for _ in range(2))
            return f"F.batch_norm({x}, {mean}, {variance}.abs(), {parameter()}, {parameter()})"
        case "group":
            return f"F.group_norm({x}, {math.gcd(shape[0], d.pick(1, 2, 4))}, {parameter()}, {parameter()})"


@step(4)
def softmax(d, x):
    return f"{d.floating(x)}.{d.pick('softmax', 'log_softmax')}({d.pick(-1, d.dim(x))})"


@step(3)
def attention(d, x):
    query = d.with_rank(x, d.pick(3, 4, 4, 4))
    *batch, length, features = query.shape
    if d.chance(0.5):
        key, value = d.pick(query, d.like(query)), d.like(query)
    else:
        shape = (*batch, d.pick(1, 5, 32, 70), features)
        key, value = d.input(shape, query.dtype, mean=d.pick(0, 3)), d.input(shape, query.dtype)
    scores = (length, key.shape[-2])
    require(math.prod(batch) * math.prod(scores) <= MAX_ELEMENTS)
    option = d.pick("", "", ", is_causal=True", ", scale=0.5", torch.bool, query.dtype)
    # Whether NaN spreads through the masked part depends on the size of a kernel's blocks, in eager too.
    require(option in ("", ", scale=0.5") or all(y.isfinite().all() for y in (query, key, value)))
    if isinstance(option, torch.dtype):
        mask = d.input(scores, option)
        require(mask.any())  # The same holds for an infinite gradient.
        option = f", attn_mask={mask}.detach()"
    return f"F.scaled_dot_product_attention({query}, {key}, {value}{option})"


@step(3)
def loss(d, x):
    x, reduction = d.floating(x), f"reduction='{d.pick('none', 'mean', 'sum')}'"
    match d.pick("classes", "classes", "distance", "binary"):
        case "classes":
            x = d.with_rank(x, d.pick(2, 2, 3))
            target = d.index((x.shape[0], *x.shape[2:]), x.shape[1])
            option = d.pick("", "", ", ignore_index=0", ", label_smoothing=0.1")
            require("smoothing" not in option or x.dtype != torch.float16)  # Eager's sum overflows; ours is float32.
            return f"F.cross_entropy({x}, {target}, {reduction}{option})"
        case "distance":
            return f"F.{d.pick('mse', 'l1', 'smooth_l1', 'huber')}_loss({x}, {d.like(x)}, {reduction})"
        case "binary":
            return f"F.binary_cross_entropy_with_logits({x}, {d.like(x)}.sigmoid(), {reduction})"


# Indexing


def resized(shape, dim, size):
    return (*shape[:dim], size, *shape[dim + 1 :])


def at(dim, subscript):
    return f"[{':, ' * dim}{subscript}]"


@step(4)
def gather(d, x):
    dim = d.dim(x)
    size = x.shape[dim]
    count = d.pick(1, 4, size)
    match d.pick("gather", "select", "subscript", "pair", "embedding"):
        case "gather":
            return f"{x}.gather({dim}, {d.index(resized(x.shape, dim, count), size)})"
        case "select":
            return f"{x}.index_select({dim}, {d.index((count,), size)})"
        case "subscript":
            return f"{x}{at(dim, d.index(d.pick((count,), (2, 3)), size))}"
        case "pair":
            return f"{x}[{d.index((4,), x.shape[0])}, ..., {d.index((4,), x.shape[-1])}]"
        case "embedding":
            table = d.with_rank(x, 2)
            return f"F.embedding({d.index((2, 5), table.shape[0])}, {table})"


@step(3)
def scatter(d, x):
    dim = d.dim(x)
    size, source = x.shape[dim], d.like(x)
    match d.pick("add", "extreme", "index_add", "permute", "fill"):
        case "add":
            return f"{x}.scatter_add({dim}, {d.index(x.shape, size)}, {source})"
        case "extreme":
            return f"{x}.scatter_reduce({dim}, {d.index(x.shape, size)}, {source}, '{d.pick('amax', 'amin')}')"
        case "index_add":
            return f"{x}.index_add({dim}, {d.index((size,), size)}, {source})"
        case "permute":
            return f"{x}.index_copy({dim}, {d.index((size,), size)}.argsort(stable=True), {source})"
        case "fill":
            return f"{x}.index_fill({dim}, {d.index((2,), size)}, 3)"


# Data movement and views


@step(6)
def rearrangement(d, x):
    dim = d.dim(x)
    parts = ", ".join(str(d.pick(x, d.like(x))) for _ in range(d.pick(2, 2, 3)))
    padding = tuple(d.pick(-1, 0, 1, 2) for _ in range(2 * d.rng.randint(1, min(3, x.ndim))))
    return d.pick(
        f"torch.{d.pick('cat', 'stack')}([{parts}], {dim})",
        f"torch.cat([{x}{at(dim, '1:')}, {x}{at(dim, ':1')}], {dim})",
        f"F.pad({x}, {padding}, value={d.pick(0, 1)})",
        f"F.pad({x}, {tuple(map(abs, padding))}, mode='{d.pick('reflect', 'replicate', 'circular')}')",
        f"{x}.roll({d.pick(1, -1, 3)}, {dim})",
        f"{x}.flip({d.dims(x)})",
        f"{x}.repeat({resized((1,) * x.ndim, dim, 2)})",
        f"{x}.repeat_interleave(2, {dim})",
        f"{x}.unfold({dim}, 2, {d.pick(1, 2)}).clone()",
    )


@step(8)
def reshape(d, x):
    rank = d.pick(1, 2, 2, 3, 3, 4, d.rng.randint(5, MAX_RANK))
    return d.pick(
        f"{x}.reshape({d.factors(x.numel(), rank)})",
        f"{x}.reshape({d.factors(x.numel(), rank)})",
        f"{x}.unsqueeze({d.rng.randint(0, x.ndim)})",
        d.pick(f"{x}.flatten()", f"{x}.flatten(1)", f"{x}.squeeze()"),
    )


@step(7)
def view(d, x):
    dim = d.dim(x)
    return d.pick(
        f"{x}.transpose({dim}, {d.dim(x)})",
        f"{x}.permute({tuple(d.rng.sample(range(x.ndim), x.ndim))})",
        f"{x}{at(dim, d.pick('1:', ':-1', '::2', '1::3', '1:-1'))}",
        f"{x}{at(dim, d.pick(0, -1, x.shape[dim] // 2))}",
        f"{x}.chunk(2, {dim})[-1]",
        f"{x}.unsqueeze({dim}).expand({resized((-1,) * (x.ndim + 1), dim, d.pick(2, 3))})",
        d.pick(f"{x}.diagonal(0, {dim}, {d.dim(x)})", f"{x}.contiguous()", f"{x}.detach()"),
    )


@step(9)
def write(d, x):
    """Writes to a part of x, mostly from x itself, and returns x or a reshape of it."""
    if x.is_leaf and x.requires_grad:
        x = d.let(f"{x} * 2")
    require(x.numel() and 0 not in x.stride())
    dim = d.dim(x)
    half = max(1, x.shape[dim] // 2)
    pairs = (
        ("1:", ":-1"),
        (":-1", "1:"),
        (f":{half}", f"-{half}:"),
        (f":{half}",) * 2,
        ("::2",) * 2,
        (0, -1),
        (":",) * 2,
    )
    target, source = (f"{x}{at(dim, subscript)}" for subscript in d.pick(*pairs))
    source += d.pick(".clone()", ".clone()", f".flip({dim})", f".roll(1, {dim})", ".mul(2)", ".mT.clone()")
    match d.pick("copy", "copy", "copy", "update", "fill", "mask", "index"):
        case "copy":
            d.do(f"{target}.copy_({source})")
        case "update":
            d.do(f"{target}.{d.pick('add_', 'sub_', 'mul_')}({source})")
        case "fill":
            d.do(f"{target}.{d.pick('zero_()', 'fill_(2)', 'neg_()', 'clamp_(-1, 1)', 'add_(1)', 'mul_(0.7)')}")
        case "mask":
            d.do(f"{x}.masked_fill_({d.mask(x)}, 1)")
        case "index":
            order = d.index(x.shape[:1], x.shape[0])
            d.do(f"{x}.index_put_(({order}.argsort(stable=True),), {x}.clone(), accumulate={d.chance(0.3)})")
    if d.chance(0.4):  # A reshape that moves nothing lets XLA update the buffer in place.
        return f"{x}.unsqueeze({d.rng.randint(0, x.ndim)}).clone()"
    return (d.chance(0.4) and d.attempt(reshape, x)) or x
