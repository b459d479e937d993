"""`mark_composites` finds the layers of unedited models, and marks only those that are what they seem."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
from tests.helpers import assert_matches_eager, composite_names, gradients_of, stablehlo, to_cpu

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
