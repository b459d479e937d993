"""`mark_composites` finds the layers of unedited models, and marks only those that are what they seem."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import torch_xla
from tests.helpers import (
    assert_matches_eager,
    assert_same_as_cpu,
    composite_names,
    gradients_of,
    run_python,
    stablehlo,
    to_cpu,
)
from torch_xla.stablehlo import exported_program_to_stablehlo

ALL = {f"composite.{name}{end}" for name in ("rms_norm", "rope", "swiglu") for end in ("", "_backward")}
SIZES = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 50}


def decoder(family, **options):
    import transformers

    kind = getattr(transformers, f"{family}ForCausalLM")
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    model = kind(kind.config_class(**SIZES, **ids, num_key_value_heads=1, **options))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model


def assert_trains_as_unmarked(reference, wanted):
    model, ids = torch_xla.mark_composites(copy.deepcopy(reference).to("xla")), torch.randint(1, 50, (2, 6))
    for each, tokens in ((model, ids.to("xla")), (reference, ids)):
        each(tokens, labels=tokens).loss.backward()
    assert set(composite_names(stablehlo(*(each for each in gradients_of(model) if each is not None)))) & ALL == wanted
    torch_xla.sync()
    torch.testing.assert_close(to_cpu(gradients_of(model)), gradients_of(reference), rtol=1e-3, atol=1e-5)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Llama", {}),
        ("Qwen3", {"head_dim": 8}),
        ("Mistral", {}),
        ("Olmo2", {}),
        ("Qwen2", {}),
        ("Phi3", {}),
        ("Phi3", {"partial_rotary_factor": 0.5}),
    ],
)
def test_a_decoder_has_its_layers_as_composites_both_ways(family, options):
    model = assert_trains_as_unmarked(decoder(family, **options), ALL)
    assert not any(mark.left_because for mark in model.composite_marks)


@pytest.mark.slow
def test_another_activation_is_left_and_reported():
    with pytest.warns(UserWarning, match=r"left 1 layers, such as model.layers.0.mlp, a composite.swiglu: it differs"):
        assert_trains_as_unmarked(decoder("Gemma", head_dim=8), {name for name in ALL if "swiglu" not in name})


@pytest.mark.slow
def test_with_lora():
    import peft

    config = peft.LoraConfig(target_modules=["q_proj", "gate_proj"], init_lora_weights=False)
    assert_trains_as_unmarked(peft.get_peft_model(decoder("Llama"), config), ALL)


@pytest.mark.slow
def test_only_that_model_changes_and_its_copies_stay_marked():
    other, ids = decoder("Llama").to("xla"), torch.randint(50, (2, 6)).to("xla")
    marked = torch_xla.mark_composites(copy.deepcopy(other))
    assert not ALL & set(composite_names(stablehlo(other(ids).logits)))
    for duplicate in (copy.deepcopy(marked), pickle.loads(pickle.dumps(marked))):
        with torch.autocast("xla"):
            actual, expected = duplicate(ids).logits, other(ids).logits
        assert "composite.rope" in composite_names(stablehlo(actual))
        torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0.05, atol=0.05)


class Gated(nn.Module):
    def __init__(self, product=lambda self, gate, up: self.act_fn(gate) * up):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(4, 4) for _ in range(3))
        self.act_fn, self.product = nn.SiLU(), product

    def forward(self, x):
        return self.down_proj(self.product(self, self.gate_proj(x), self.up_proj(x)))


def unit(x, eps):
    return x * (x.pow(2).mean(-1, keepdim=True) + eps).rsqrt()


class Norm(nn.Module):
    def __init__(self, formula=lambda x, weight, eps: weight * unit(x, eps)):
        super().__init__()
        self.weight, self.eps, self.formula = nn.Parameter(torch.randn(4)), 1e-3, formula

    def forward(self, x):
        return self.formula(x, self.weight, self.eps)


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, grad: grad / 2)


def doubled_unseen(x):
    with torch.no_grad():
        return x.mul_(2)


def assert_acts_as_unmarked(layer, change, is_named, use=lambda layer, x: layer(x)):
    def program(device):
        model, x = copy.deepcopy(layer).to(device), (torch.randn(3, 5, 4) * 3).to(device).requires_grad_()
        if device == "xla":
            torch_xla.mark_composites(model)(x)
        change(model)
        y = use(model, x)
        grads = torch.autograd.grad(y.sin().sum(), [x, *model.parameters()], allow_unused=True)
        found = [each for each in grads if each is not None]
        assert device == "cpu" or len(ALL & set(composite_names(stablehlo(y, *found)))) == is_named
        return y, grads

    assert_same_as_cpu(program, rtol=1e-4, atol=1e-4)


NORMS = {
    "a product for the square": (2, lambda x, w, eps: torch.rsqrt((x * x).mean(-1).unsqueeze(-1) + eps) * x * w),
    "a division": (2, lambda x, w, eps: x / (x.square().sum(-1, keepdim=True) / 4 + eps).sqrt() * w),
    "a norm": (2, lambda x, w, eps: x * (x.norm(dim=-1, keepdim=True) ** 2 / 4 + eps) ** -0.5 * w),
    "an offset": (2, lambda x, w, eps: unit(x.double(), eps).float() * (1 + w)),
    "another eps": (2, lambda x, w, eps: unit(x, 0.5) * w),
    "eps outside the root": (0, lambda x, w, eps: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + eps) * w),
    "a factor": (0, lambda x, w, eps: unit(x, eps) * w * 1.00001),
    "a clamp": (0, lambda x, w, eps: unit(x.clamp(-1e9, 1e9), eps) * w),
    "a rounding": (0, lambda x, w, eps: unit(x.half().float(), eps) * w),
    "another dimension": (0, lambda x, w, eps: x * (x.pow(2).mean(1, keepdim=True) + eps).rsqrt() * w),
    "a detach": (0, lambda x, w, eps: x * (x.detach().pow(2).mean(-1, keepdim=True) + eps).rsqrt() * w),
    "a gradient of its own": (0, lambda x, w, eps: Halved.apply(unit(x, eps)) * w),
    "a write that autograd does not see": (0, lambda x, w, eps: doubled_unseen(unit(x, eps) * 0.5) * w),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_named_only_while_it_is_one(name):
    is_named, formula = NORMS[name]
    assert_acts_as_unmarked(Norm(), lambda layer: setattr(layer, "formula", formula), is_named)


PRODUCTS = {
    "the other order": (2, lambda _, gate, up: up * F.silu(gate)),
    "a sigmoid": (2, lambda _, gate, up: gate.sigmoid() * gate * up),
    "a detached activation": (2, lambda _, gate, up: F.silu(gate).detach() * up),
    "another activation": (0, lambda _, gate, up: gate.relu() * up),
    "a sigmoid of the other": (0, lambda _, gate, up: up.sigmoid() * gate * up.exp()),
    "a detached sigmoid": (0, lambda _, gate, up: gate.sigmoid().detach() * gate * up),
    "a clamp": (0, lambda _, gate, up: (F.silu(gate) * up).clamp(-1e4, 1e4)),
    "a gradient of its own": (0, lambda _, gate, up: Halved.apply(F.silu(gate)) * up),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_an_mlp_is_named_only_while_it_is_a_swiglu(name):
    is_named, product = PRODUCTS[name]
    assert_acts_as_unmarked(Gated(), lambda layer: setattr(layer, "product", product), is_named)


def keep_activation(layer):
    layer.act_fn.register_forward_hook(lambda _, __, y: setattr(layer, "kept", y))


def hook_its_gradient(layer, x):
    y = layer(x)
    layer.kept.register_hook(torch.neg)
    return y


def test_hooks_run_and_what_they_keep_has_its_gradient():
    assert_acts_as_unmarked(Gated(), keep_activation, 2, lambda layer, x: layer(x) + layer.kept.abs().mean())
    assert_acts_as_unmarked(Gated(), keep_activation, 1, hook_its_gradient)
    assert_acts_as_unmarked(
        Gated(), keep_activation, 0, lambda layer, x: torch.autograd.grad(layer(x).sum(), layer.kept)[0] * x
    )
    assert_acts_as_unmarked(Gated(), lambda layer: layer.act_fn.register_forward_hook(lambda _, __, y: y + 1), 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_marked_layers_can_be_checkpointed(reentrant):
    def program(device):
        model, x = nn.Sequential(Norm(), Gated()).to(device), torch.randn(3, 4).to(device).requires_grad_()
        checkpoint(
            model if device == "cpu" else torch_xla.mark_composites(model), x * 2, use_reentrant=reentrant
        ).sum().backward()
        assert device == "cpu" or len(ALL & set(composite_names(stablehlo(x.grad)))) >= 3
        return x.grad, gradients_of(model)

    assert_same_as_cpu(program)


def test_marked_layers_have_eagers_other_derivatives():
    def program(device):
        model, (x, direction) = nn.Sequential(Norm(), Gated()).to(device), torch.randn(2, 3, 4).to(device)
        if device == "xla":
            torch_xla.mark_composites(model)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, direction))).tangent
        hessian = torch.autograd.functional.hessian(lambda x: model(x).square().sum(), x[0], vectorize=True)
        return tangent, hessian, torch.func.jvp(model, (x,), (direction,)), torch.vmap(torch.func.jacrev(model))(x)

    assert_same_as_cpu(program, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["torch.compile", "export"])
def test_the_marks_survive_tracing(how):
    reference, ids = decoder("Llama", use_cache=False), torch.randint(1, 50, (2, 6))
    model = torch_xla.mark_composites(copy.deepcopy(reference))
    if how == "export":
        logits = torch.export.export(model, (ids,)).module()(ids).logits
        text = exported_program_to_stablehlo(torch.export.export(model, (ids,))).get_stablehlo_text()
    else:
        logits = torch.compile(model.to("xla"), fullgraph=True)(ids.to("xla")).logits
        text = stablehlo(logits, *torch.autograd.grad(logits.sum(), model.model.embed_tokens.weight))
    assert len(ALL & set(composite_names(text))) == (3 if how == "export" else 6)
    torch.testing.assert_close(logits.cpu(), reference(ids).logits, rtol=1e-4, atol=1e-4)


def test_marking_does_not_start_the_runtime():
    source = """
        import torch_xla, torch_xla.runtime as xr
        from tests.composites.test_known_layers import Gated
        print(torch_xla.mark_composites(Gated()).composite_marks[0].left_because == "")
        xr.use_spmd()
        xr.set_device_type("OTHER")
    """
    assert run_python(source).stdout.strip() == "True"


def test_the_whole_ops_match_their_definitions(tier):
    def rope(x, cos, sin):
        return (
            torch.ops.lazuli.rope(x, cos, sin) if x.is_xla else x * cos + torch.cat([-x[..., 3:], x[..., :3]], -1) * sin
        )

    def swiglu(gate, up):
        return torch.ops.lazuli.swiglu(gate, up) if gate.is_xla else F.silu(gate) * up

    assert_matches_eager(rope, torch.randn(2, 5, 3, 6).transpose(1, 2), *torch.randn(2, 2, 1, 5, 6))
    assert_matches_eager(swiglu, *torch.randn(2, 3, 7))
    with pytest.raises(RuntimeError, match="rope expected an even width"):
        torch.ops.lazuli.rope(*torch.ones(3, 5).to("xla"))


def squared(x, scale=1.0):
    return x * x * scale


class Squares(nn.Module):
    def forward(self, x):
        return squared(x, scale=2.0) + 1


def test_a_table_may_name_a_function_beside_a_class():
    x = torch.ones(2).to("xla")
    y = torch_xla.mark_composites(Squares(), {squared: "acme.square", Squares: "acme.layer"})(x)
    assert set(composite_names(stablehlo(y))) == {"acme.square", "acme.layer"}
    assert y.tolist() == [3, 3]
    assert composite_names(stablehlo(Squares()(x))) == []


def test_a_marked_function_and_the_globals_beside_it_can_be_replaced(monkeypatch):
    model, x = torch_xla.mark_composites(Squares(), {squared: "acme.square"}), torch.ones(2).to("xla")
    monkeypatch.setitem(globals(), "squared", lambda x, scale: x * scale * 5)
    assert model(x).tolist() == [11, 11]
    monkeypatch.setattr(Squares, "forward", lambda self, x: squared(x, scale=1.0) - 1)
    assert composite_names(stablehlo(y := model(x))) == ["acme.square"]
    assert y.tolist() == [4, 4]
