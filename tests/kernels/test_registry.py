"""Registering, choosing, verifying and reporting kernels."""

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from tests.helpers import stablehlo
from torch_xla import register_kernel
from torch_xla.experimental.stablehlo_custom_call import stablehlo_custom_call

PLATFORM = torch_xla.runtime.device_type()

pytestmark = pytest.mark.usefixtures("tier")


def silu(size=2):
    return F.silu(torch.ones(size).to("xla")).tolist()


@pytest.mark.cpu_platform("a Python kernel")
def test_the_newest_kernel_that_accepts_wins():
    def small(x):
        assert x.is_meta
        return x.numel() < 3

    with register_kernel("composite.silu", lambda x: x + 1, when=lambda x: x.numel() < 4):
        with register_kernel("composite.silu", lambda x: x + 2, when=small):
            assert (silu(2), silu(3)) == ([3, 3], [2, 2, 2])
            assert silu(4) == pytest.approx(F.silu(torch.ones(4)).tolist())
        assert silu(2) == [2, 2]


def test_a_kernel_for_another_platform_is_not_used_and_text_has_no_kernels():
    with register_kernel("composite.silu", "vendor_silu", platform="tpu"), register_kernel("composite.gelu", torch.neg):
        assert silu() == pytest.approx(F.silu(torch.ones(2)).tolist())
        assert "custom_call" not in stablehlo(F.gelu(torch.ones(2).to("xla")))


@pytest.mark.cpu_platform("a Python kernel")
def test_a_kernel_gets_none_for_an_absent_operand_and_numbers_by_name():
    def layer_norm(x, weight, bias, *, normalized_shape, eps):
        assert (weight, normalized_shape, eps) == (None, [2], 0.5)
        return x + bias, x[:1], x[:1]

    x = torch.ones(2).to("xla")
    with register_kernel("composite.layer_norm", layer_norm):
        assert F.layer_norm(x, (2,), None, x, 0.5).tolist() == [2, 2]
    with register_kernel("composite.addcmul", lambda a, b, c, *, value: a * value):
        assert [torch.addcmul(x, x, x, value=value)[0].item() for value in (2.5, 3.5)] == [2.5, 3.5]


@pytest.mark.cpu_platform("a Python kernel")
def test_a_kernel_is_shielded_from_its_caller_and_its_caller_from_it():
    def vandal(x):
        assert (x @ x).dtype == torch.float32
        assert not torch.is_grad_enabled()
        return x.zero_()

    x = torch.ones(2, 2).to("xla")
    with register_kernel("composite.silu", vandal), torch.autocast("cpu"):
        assert F.silu(x).sum().item() == 0
    assert x.sum().item() == 4


def fail(x):
    raise KeyError("from the kernel")


@pytest.mark.parametrize(
    ("kernel", "error", "match"),
    [
        (fail, KeyError, "from the kernel"),
        (lambda x: x.double(), RuntimeError, r"composite.silu.*dtype Float.*returned dtype Double"),
        (lambda x: x[:1], RuntimeError, r"shape \[2\].*shape \[1\]"),
        (lambda x: (x, x), RuntimeError, "1 tensors, but returned 2"),
        (lambda x: None, RuntimeError, "returned None"),
        (lambda x: 1.0, TypeError, "returned a float"),
        (lambda x: x.to("xla").neg().cpu(), RuntimeError, "cannot use xla tensors"),
    ],
)
@pytest.mark.cpu_platform("a Python kernel")
def test_a_faulty_kernel_raises_and_spares_the_rest_of_the_graph(kernel, error, match):
    x = torch.ones(2).to("xla")
    with register_kernel("composite.silu", kernel):
        broken, spared = F.silu(x), x + 1
        with pytest.raises(error, match=match):
            torch_xla.sync(wait=True)
    assert spared.tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="lost"):
        broken.cpu()


@pytest.mark.cpu_platform("a Python kernel")
def test_an_exception_in_the_predicate_reaches_the_user():
    with register_kernel("composite.silu", torch.neg, when=fail), pytest.raises(KeyError):
        silu()


def test_bad_registrations_are_errors():
    with pytest.raises(ValueError, match="Did you mean 'gelu'"):
        register_kernel("composite.gellu", torch.neg)
    with pytest.raises(ValueError, match="full name"):
        register_kernel("gelu", torch.neg)
    with pytest.raises(TypeError, match="expected a function"):
        register_kernel("composite.gelu", 3)


@pytest.mark.parametrize(("offset", "error"), [(0.25, "0.25"), (float("nan"), "inf")])
@pytest.mark.cpu_platform("a Python kernel")
def test_verify_mode_names_a_wrong_kernel_even_inside_a_composite(offset, error):
    outer = torch_xla.composite("test.outer")(lambda x: F.silu(x) * 2)
    x = torch.zeros(2, 3).to("xla")
    with torch_xla.verify_kernels():
        with register_kernel("composite.silu", F.silu):
            assert outer(x).sum().item() == 0
        message = rf"composite.silu\(f32\[2,3\]\) -> f32\[2,3\] differs.*error is {error}"
        with (
            register_kernel("composite.silu", lambda x: F.silu(x) + offset),
            pytest.raises(RuntimeError, match=message),
        ):
            outer(x).cpu()


@pytest.mark.cpu_platform("a Python kernel")
def test_the_report_lists_a_steps_composites():
    x = torch.ones(2, 3).to("xla").requires_grad_()
    with register_kernel("composite.silu", F.silu), torch_xla.composite_report() as report:
        F.silu(F.silu(x)).sum().backward()
    assert report == [
        ("composite.silu", 1, "(f32[2,3]) -> f32[2,3]", True),  # Nothing reads the second.
        ("composite.silu_backward", 2, "(f32[2,3], f32[2,3]) -> f32[2,3]", False),
    ]
    assert str(report).splitlines()[2].split()[:3] == ["composite.silu_backward", "2", "decomposition"]


def test_a_kernel_that_emits_replaces_the_composite_in_the_module(tier):
    calls = []

    def twice(x, *, approximate):
        calls.append(x.device.type)
        return F.gelu(x, approximate=approximate) * 2.5  # The op itself gets no kernel in here.

    x = torch.randn(3, 4)
    with register_kernel("composite.gelu", twice, PLATFORM, emits=True):
        for _ in range(2):
            y = F.gelu(x.to("xla").t())
            torch.testing.assert_close(y.cpu(), F.gelu(x.t()) * 2.5)
        assert calls == ["xla"]
        y = F.gelu(x.to("xla"))
        assert "custom_call" not in (module := torch_xla._XLAC.pending_module())
        assert "composite.gelu" not in module


def test_a_kernel_that_emits_gets_run_time_numbers_as_tensors():
    x = torch.tensor([-2.0]).to("xla")
    with register_kernel("composite.leaky_relu", lambda x, negative_slope: x + negative_slope, PLATFORM, emits=True):
        assert [F.leaky_relu(x, slope).item() for slope in (0.5, 0.25)] == [-1.5, -1.75]


def test_a_kernel_that_emits_may_call_a_vendors_target_with_layouts():
    def vendors(x):
        return stablehlo_custom_call([x], "acme$silu", [x.shape], [x.dtype], operand_layouts=[[0, 1]])

    with register_kernel("composite.silu", vendors, PLATFORM, emits=True):
        y = F.silu(torch.ones(2, 3).to("xla"))
        module = torch_xla._XLAC.pending_module()
        del y
    assert "operand_layouts = [dense<[0, 1]> : tensor<2xindex>], result_layouts = [dense<[1, 0]>" in module
    with pytest.raises(ValueError, match=r"permute \[\[0\]\], but got \[\[1\]\]"):
        stablehlo_custom_call([torch.ones(2).to("xla")], "acme", [[2]], [torch.float32], result_layouts=[[1]])


@pytest.mark.parametrize(
    ("kernel", "match"),
    [
        (lambda x: x + torch.rand_like(x), "only its arguments and numbers"),
        (lambda x: x + torch.ones(2).to("xla"), "only its arguments and numbers"),
        (lambda x: x * x.sum().item(), "cannot use xla tensors|reads a tensor's value"),
        (lambda x: x[:1], r"shape \[2\].*shape \[1\]"),
    ],
)
def test_a_faulty_kernel_that_emits_raises_and_loses_nothing(kernel, match):
    y = F.silu(torch.zeros(2).to("xla"))
    with pytest.raises(RuntimeError, match=match), register_kernel("composite.silu", kernel, PLATFORM, emits=True):
        y.cpu()
    assert y.tolist() == [0, 0]
