"""What PyTorch leaves open is the same in both tiers, so that no result jumps when its graph is compiled."""

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from tests.helpers import EXACT, assert_same_as_cpu, run_python

pytestmark = pytest.mark.usefixtures("tier")

FLOATS = [torch.float32, torch.float64, torch.bfloat16]


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64, torch.uint8])
@pytest.mark.parametrize(("shape", "dim"), [((70, 64), 1), ((3000, 3), 0)])
def test_ties_keep_their_order(shape, dim, dtype):
    x, size = torch.randn(shape).mul(3).round().to(torch.int64 if dtype == torch.uint8 else dtype).to(dtype), shape[dim]
    last_mode = size - 1 - x.eq(x.mode(dim, True).values).flip(dim).byte().argmax(dim, True)
    mode = x.to("xla").mode(dim, True)
    if x.is_floating_point():
        x.view(-1)[::50] = torch.nan
    rising, falling = (x.sort(dim=dim, descending=each, stable=True).indices for each in (False, True))
    y = x.to("xla")
    pairs = [
        (y.sort(dim), rising),
        (y.sort(dim, descending=True), falling),
        (y.topk(8, dim), falling.narrow(dim, 0, 8)),
        (y.topk(size - 9, dim, largest=False, sorted=False), rising.narrow(dim, 0, size - 9)),
        (y.kthvalue(30, dim, True), rising.narrow(dim, 29, 1)),
    ]
    torch_xla.sync()
    assert torch.equal(mode.indices.cpu(), last_mode)
    for (values, indices), expected in pairs:
        assert torch.equal(indices.cpu(), expected)
        torch.testing.assert_close(values.cpu(), x.gather(dim, expected), equal_nan=True, **EXACT)


@pytest.mark.parametrize("median", [torch.median, torch.nanmedian])
def test_the_median_of_equal_rows_is_that_row(median):
    row = torch.randn(5)  # Eager gets this wrong.
    assert torch.equal(median(row.to("xla").expand(3, -1), 0).values.cpu(), row)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float16])
def test_floats_that_an_integer_cannot_hold_become_eagers_integers(dtype):
    sizes = torch.tensor([torch.nan, torch.inf, 1.5, 300.5, 7e4, 2**31, 3e9 + 1, 2**63, 2e19], dtype=torch.float64)
    x = torch.cat([sizes, -sizes]).to(dtype).repeat(9)
    integers = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
    assert_same_as_cpu(lambda device: [x.to(device).to(each) for each in integers])


def test_a_negative_float_wraps_around_a_wide_unsigned_integer():
    x = torch.tensor([-1.5, 2**63, 3e9]).to("xla")
    assert x.to(torch.uint32).tolist() == [2**32 - 1, 0, 3e9]
    assert x.to(torch.uint64).tolist() == [2**64 - 1, 2**63, 3e9]


FUNCTIONS = [
    *(torch.exp, torch.log, torch.log2, torch.log1p, torch.sqrt, torch.rsqrt, torch.reciprocal, torch.sigmoid),
    *(torch.tanh, torch.erfc, torch.lgamma, torch.sign, torch.special.entr, F.softplus, F.logsigmoid, F.silu),
    lambda x: x.abs() ** 0.3,
    lambda x: x / 3,
    lambda x: x.sigmoid().log(),
    lambda x: x[:, None].repeat(1, 8) @ torch.eye(8, dtype=x.dtype, device=x.device),
    lambda x: torch.stack([x, x * 0], 1).softmax(1),
]


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_denormal_numbers_are_kept(dtype):
    tiny, edge = torch.finfo(dtype).tiny, -torch.tensor(torch.finfo(dtype).tiny, dtype=torch.float64).log().item()
    x = torch.tensor([tiny / 2, tiny / 50, edge + 0.3, edge + 1, edge + 9, (edge + 3) ** 0.5], dtype=dtype)
    x = torch.cat([x, -x]).repeat(8)
    tolerance = {"rtol": 1e-4, "atol": 2 * tiny * torch.finfo(dtype).eps, "equal_nan": True}
    assert_same_as_cpu(lambda device: [function(x.to(device)) for function in FUNCTIONS], **tolerance)


def test_the_entropy_of_a_confident_softmax_is_finite_on_all_threads():
    def program(device):
        logits = torch.zeros(2048, 512)
        logits[:, 0] = 90
        probabilities = logits.to(device).softmax(1)
        return (probabilities * probabilities.log()).sum(1) * 1e36

    assert_same_as_cpu(program, rtol=1e-3, atol=0)


@pytest.mark.cpu_platform("an accelerator does not follow the host's mode")
def test_denormal_numbers_follow_the_mode_in_which_they_were_recorded():
    # Eager's other threads keep the mode that they were started in.
    source = """
        import torch
        torch.set_num_threads(1)
        x, results = torch.full((1 << 21,), 1e-30).to("xla"), []
        for mode in (False, True, False, True):
            assert torch.set_flush_denormal(mode)
            results.append(x * 1e-10)
        torch.set_flush_denormal(False)
        print(*(each.cpu().count_nonzero().item() >> 11 for each in results))
    """
    assert run_python(source).stdout == "1024 0 1024 0\n"


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("transposed", [False, True])
def test_nan_in_one_group_of_a_convolution_stays_out_of_the_others_gradients(transposed, dtype):
    def program(device):
        images = torch.randint(3, (12, 4, 2, 44)).to(device, dtype)
        weight = torch.randint(3, (4, 2, 2, 1)).to(device, dtype).requires_grad_()
        y = (F.conv_transpose2d if transposed else F.conv2d)(images, weight, groups=2)
        gradient = torch.randint(-1, 2, y.shape).to(dtype)
        gradient[:, 0] = torch.nan
        y.backward(gradient.to(device))
        return weight.grad

    with torch_xla.builtin_kernels(False):
        assert_same_as_cpu(program, equal_nan=True)
