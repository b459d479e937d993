"""PyTorch's own utilities, unmodified, on the device."""

import copy
import inspect
import io

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_xla
import torch_xla.debug.metrics as met
from tests.helpers import (
    EXACT,
    assert_matches,
    assert_program_matches,
    assert_same_as_cpu,
    compiles,
    gradients_of,
    run_python,
)


def optimizer_forms():
    for name in sorted({name for name in torch.optim.__all__ if name[0].isupper()} - {"Optimizer", "SparseAdam"}):
        accepted = inspect.signature(getattr(torch.optim, name)).parameters
        forms = [{"foreach": False}, {"foreach": True}] if "foreach" in accepted else [{}]
        for options in forms + [{"fused": True}] * ("fused" in accepted):
            yield pytest.param(name, options, id=f"{name}-{options}")


@pytest.mark.parametrize(("name", "options"), list(optimizer_forms()))
def test_every_optimizer_steps_as_in_eager_without_a_fallback(name, options):
    def program(device):
        model = nn.Sequential(nn.Linear(3, 4, bias=name != "Muon"), nn.Tanh(), nn.Linear(4, 2, bias=False)).to(device)
        extra = {"max_iter": 2} if name == "LBFGS" else {}
        optimizer, x = getattr(torch.optim, name)(model.parameters(), **options, **extra), torch.randn(5, 3).to(device)

        def closure():
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            return loss

        for _ in range(3):
            optimizer.step(closure)
            torch_xla.sync()
        return list(model.parameters())

    with torch_xla.strict():
        assert_same_as_cpu(program, rtol=1e-4, atol=1e-4 if name == "Muon" else 1e-5)  # Muon works in bfloat16.


@pytest.mark.parametrize("foreach", [None, False, True])
def test_gradient_clipping(foreach):
    def program(device):
        model = nn.Linear(3, 4).to(device)
        model(torch.randn(5, 3).to(device)).square().sum().backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=foreach)
        nn.utils.clip_grad_value_(model.parameters(), 0.2, foreach=foreach)
        return norm, [parameter.grad for parameter in model.parameters()]

    assert_same_as_cpu(program)


def transformer_block(x, weight, mask):
    x = F.rms_norm(F.linear(x, weight, weight[0]), (4,), weight[1])
    x = F.scaled_dot_product_attention(x[None], x[None], x[None], attn_mask=mask)[0] @ weight
    logits = torch.einsum("bsn,mn->bms", F.gelu(F.layer_norm(x, (4,))), weight)
    return F.cross_entropy(logits, torch.ones(2, 3, dtype=torch.int64, device=x.device))


def block_inputs(device):
    return [
        torch.randn(shape, dtype=torch.float64).to(device).requires_grad_() for shape in ((2, 3, 4), (4, 4), (3, 3))
    ]


def test_double_backward():
    def program(device):
        inputs = block_inputs(device)
        grads = torch.autograd.grad(transformer_block(*inputs), inputs, create_graph=True)
        return grads, torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)

    assert_same_as_cpu(program)


@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:.*torch.jit")
def test_function_transforms():
    def program(device):
        x, weight, mask = (each.detach() for each in block_inputs(device))
        per_sample = torch.vmap(torch.func.grad(transformer_block, 1), (0, None, None))(
            torch.stack([x, -x]), weight, mask
        )
        tangent = torch.func.jvp(lambda w: F.linear(x, w).tanh() @ w, (weight,), (weight,))
        jacobian = torch.autograd.functional.jacobian(lambda w: F.linear(x, w) @ w, weight, vectorize=True)
        return per_sample, tangent, jacobian

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_same_as_cpu(program)


def test_inference_mode():
    def program(device):
        inputs = block_inputs(device)
        with torch.inference_mode():
            made = transformer_block(*inputs)
            made += inputs[1][0, 0]
        return made

    assert_same_as_cpu(program)


def test_the_input_of_a_frozen_linear_may_be_overwritten():
    def program(device):
        leaf, layer = torch.randn(2, 3, 4).to(device).requires_grad_(), nn.Linear(4, 4).requires_grad_(False).to(device)
        x = leaf * 2
        x += layer(x)
        x.square().sum().backward()
        return leaf.grad

    assert_same_as_cpu(program)


def test_hooks():
    def program(device):
        model, seen = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)).to(device), []
        model[0].register_forward_hook(lambda module, inputs, output: output * 2)
        model[1].register_full_backward_hook(lambda module, inputs, outputs: seen.append(inputs[0].cpu()))
        model[0].weight.register_hook(lambda grad: grad + 1)
        model(torch.randn(5, 3).to(device)).sum().backward()
        return seen, model[0].weight.grad

    assert_same_as_cpu(program)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_dropout_mask(reentrant):
    x = torch.ones(100, device="xla", requires_grad=True)
    y = checkpoint(lambda a: F.dropout(a * 1, 0.5), x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y.detach())


@pytest.mark.slow
@pytest.mark.cpu_platform("the plugin's scheduler puts the weights' gradients off, and so keeps every activation")
def test_checkpointing_saves_memory():
    source = """
        import sys, torch, torch_xla
        from benchmarks.machine import memory_mib
        from torch import nn
        from torch.utils.checkpoint import checkpoint
        blocks = [nn.Sequential(nn.Linear(32, 1024), nn.GELU(), nn.Linear(1024, 32)).to("xla") for _ in range(12)]
        x, mode = torch.randn(8192, 32).to("xla").requires_grad_(), sys.argv[1]
        start = memory_mib(peak=True)  # Not `ru_maxrss`, which a process inherits from its parent.
        for block in blocks:
            x = x + (block(x) if mode == "off" else checkpoint(block, x, use_reentrant=mode == "reentrant"))
        x.sum().backward()
        torch_xla.sync(wait=True)
        print(memory_mib(peak=True) - start)
    """
    plain, *saving = (float(run_python(source, mode).stdout) for mode in ("off", "on", "reentrant"))
    assert max(saving) < plain / 2


def test_saving_loading_and_copying(tmp_path):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).to("xla", torch.bfloat16)
    state = {**model.state_dict(), "view": model[0].weight.detach().t()[1:] * 1}
    expected = {name: value.cpu() for name, value in state.items()}
    torch.save(state, buffer := io.BytesIO())
    torch.save(expected, tmp_path / "cpu.pt")
    safetensors.torch.save_file({name: value.contiguous() for name, value in state.items()}, tmp_path / "state")
    for loaded in (
        torch.load(io.BytesIO(buffer.getvalue())),
        torch.load(tmp_path / "cpu.pt", map_location="xla"),
        safetensors.torch.load_file(tmp_path / "state", device="xla"),
        copy.deepcopy(state),
    ):
        assert all(value.is_xla for value in loaded.values())
        torch.testing.assert_close({name: (value + 0).cpu() for name, value in loaded.items()}, expected)


def test_printing():
    assert repr(torch.tensor([1.0, 2.5]).to("xla") * 2) == "tensor([2., 5.], device='xla:0')"
    assert f"{torch.tensor(1.5).to('xla'):.2f}" == "1.50"


def test_random_state_can_be_saved_and_forked():
    state = torch.xla.get_rng_state()
    with torch.random.fork_rng(device_type="xla"):
        forked = torch.rand(8, device="xla")
    first, second = torch.rand(8, device="xla"), torch.rand(8, device="xla")
    torch.xla.set_rng_state(state)
    assert torch.equal(first, forked)
    assert torch.equal(first, torch.rand(8, device="xla"))
    assert not torch.equal(first, second)


def test_version_1_of_the_generators_state_gives_the_same_draws():
    generator = torch.Generator("xla")
    generator.set_state(torch.tensor([1, 1234, 5]).view(torch.uint8))
    assert torch.randint(1000, (4,), device="xla", generator=generator).tolist() == [520, 941, 945, 923]
    with pytest.raises(RuntimeError, match="got version 2"):
        generator.set_state(torch.tensor([2, 1234, 5]).view(torch.uint8))


def test_using_the_device_leaves_the_cpus_random_state_alone():
    state = torch.get_rng_state()
    F.dropout(torch.randn(3, 5, 7, device="xla").bernoulli_(0.3).normal_(), 0.2).cpu()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_data_loader_workers_run_beside_the_device():
    total = torch.zeros(()).to("xla")
    for batch in torch.utils.data.DataLoader(torch.arange(8.0), batch_size=2, num_workers=2):
        total += batch.to("xla").sum()
        torch_xla.sync()
    assert total.item() == 28


def test_the_default_device_can_be_xla():
    met.clear_all()
    with torch.device("xla"):
        layer = nn.Linear(3, 2)
        layer(torch.tensor([[1.0, 2.0, 3.0]])).sum().backward()
    assert layer.weight.grad.tolist() == [[1, 2, 3]] * 2
    assert compiles() > 0
    assert not met.executed_fallback_ops()


def test_the_device_needs_no_import_and_importing_starts_nothing():
    printed = run_python("""
        import sys, torch
        print("jaxlib" in sys.modules)
        torch.ones(1, requires_grad=True).sum().backward()
        x = torch.ones(2).to("xla").requires_grad_()
        (x * 3).sum().backward()
        print(x.grad.tolist())
    """).stdout
    assert printed.splitlines() == ["False", "[3.0, 3.0]"]


# Cases from public bug reports against PyTorch on XLA. Each docstring links its report.


def test_module_cast_after_move_changes_output_dtype():
    """https://github.com/pytorch/xla/issues/4167"""

    def program(device):
        embedding = nn.Embedding(5, 3).to(device).to(torch.bfloat16)
        return embedding(torch.tensor([4, 0, 2]).to(device))

    assert_program_matches(program, **EXACT)


def test_stock_checkpoint_gives_plain_gradients():
    """https://github.com/aws-neuron/aws-neuron-sdk/issues/1317"""

    def train(device, **checkpoint_options):
        torch.manual_seed(0)
        block = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).to(device)
        x = torch.randn(5, 3).to(device).requires_grad_()
        y = checkpoint(block, x, **checkpoint_options) if checkpoint_options else block(x)
        y.square().sum().backward()
        torch_xla.sync()
        return y, x.grad, gradients_of(block)

    for use_reentrant in (False, True):
        assert_matches(train("xla", use_reentrant=use_reentrant), train("cpu"))


def test_module_moved_earlier_runs_in_inference_mode():
    """https://github.com/cambrian-mllm/cambrian/issues/76"""

    def program(device):
        linear, x = nn.Linear(3, 2).to(device), torch.randn(2, 4, 3).to(device)
        with torch.inference_mode():
            return linear(x), linear(x[0])

    assert_program_matches(program)
