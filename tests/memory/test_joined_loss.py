"""The pass that joins a Linear and its cross entropy: where it fires, and where it must not."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import torch_xla
from tests.helpers import assert_same_as_cpu

BATCH, TOKENS, WIDTH, CLASSES = 3, 101, 24, 20_011  # Two chunks, which overlap when compiled.
CLOSE = {"rtol": 1e-3, "atol": 1e-4}
JOINED = {"composite.linear_cross_entropy", "composite.linear_cross_entropy_backward"}


def operands(device, dtype=torch.float32):
    shapes = (BATCH, TOKENS, WIDTH), (CLASSES, WIDTH), (CLASSES,)
    leaves = [(torch.randn(shape) / 2).to(device, dtype).requires_grad_() for shape in shapes]
    target = torch.randint(CLASSES, (BATCH, TOKENS)).masked_fill(torch.rand(BATCH, TOKENS) < 0.2, -100)
    return *leaves, target.to(device)


def flat(logits, target, **options):
    return F.cross_entropy(logits.float().view(-1, CLASSES), target.view(-1), **options)


def composites_of(program, **tolerance):
    with torch_xla.composite_report() as report:
        assert_same_as_cpu(program, **tolerance or CLOSE)
    return {row.name for row in report}


def training(loss_of):
    def program(device):
        x, weight, bias, target = operands(device)
        loss = loss_of(F.linear(x, weight, bias), target)
        (loss * torch.rand(loss.shape).to(device)).sum().backward()
        return loss.detach(), x.grad, weight.grad, bias.grad

    return program


FORMS = {
    "flat": flat,
    "sum": lambda z, t: flat(z, t, reduction="sum"),
    "none": lambda z, t: flat(z, t, reduction="none"),
    "smoothed": lambda z, t: flat(z, t, label_smoothing=0.2),
    "weighted": lambda z, t: flat(z, t, weight=torch.rand(CLASSES).to(z.device), label_smoothing=0.1),
    "shifted": lambda z, t: flat(z[:, :-1].contiguous(), t[:, 1:].contiguous()),
    "strided": lambda z, t: flat(z[1:, ::2].contiguous(), t[1:, ::2].contiguous()),
    "classes second": lambda z, t: F.cross_entropy(z.transpose(1, 2), t),
    "tokens first": lambda z, t: flat(z.transpose(0, 1).contiguous(), t.T.contiguous()),
}
OTHERS = {
    "capped": lambda z, t: flat(z.tanh(), t),
    "some classes": lambda z, t: F.cross_entropy(z[..., :9000].flatten(0, 1), t.flatten().clamp_max(8999)),
    "rows mixed up": lambda z, t: F.cross_entropy(z.view(CLASSES, -1), torch.arange(CLASSES, device=z.device) % 9),
    "rows repeated": lambda z, t: flat(z[:1].expand_as(z).contiguous(), t),
    "rounded": lambda z, t: flat(z.half(), t),
    "second use": lambda z, t: flat(z, t) + z.logsumexp(2).square().mean(),
    "two losses": lambda z, t: flat(z, t) + flat(z, t.flip(0)),
    "written": lambda z, t: flat(z.index_fill_(2, torch.arange(9, device=z.device), -5), t),
}


@pytest.mark.parametrize("form", FORMS)
def test_it_fires_through_casts_and_views(tier, form):
    names = composites_of(training(FORMS[form]))
    assert "composite.linear_cross_entropy_backward" in names
    assert not any("cross_entropy_loss" in name for name in names)


@pytest.mark.parametrize("form", OTHERS)
def test_what_only_looks_alike_stays_right(tier, form):
    assert_same_as_cpu(training(OTHERS[form]), **CLOSE)


@pytest.mark.parametrize("frozen", [0, 1, 2])
def test_a_frozen_operand(tier, frozen):
    def program(device):
        *leaves, target = operands(device)
        leaves[frozen].requires_grad_(False)
        flat(F.linear(*leaves), target, reduction="sum").backward()
        return [each.grad for each in leaves]

    assert composites_of(program) & JOINED


def test_evaluation(tier):
    @torch.no_grad()
    def program(device):
        *leaves, target = operands(device)
        return flat(F.linear(*leaves), target)

    assert composites_of(program) & JOINED


@pytest.mark.parametrize("moment", ["read", "sync"])
def test_the_loss_is_wanted_before_the_backward_pass(tier, moment):
    def program(device):
        *leaves, target = operands(device)
        loss = flat(F.linear(*leaves), target, reduction="sum")
        value = loss.item() if moment == "read" else torch_xla.sync()
        loss.backward()
        return torch.tensor(value or 0), *(each.grad for each in leaves)

    assert "composite.linear_cross_entropy_backward" in composites_of(program)


@pytest.mark.parametrize("reads_first", [False, True])
def test_kept_logits_are_those_from_before_the_update(tier, reads_first):
    def program(device):
        *leaves, target = operands(device)
        optimizer, kept = torch.optim.SGD(leaves, lr=1), []
        for _ in range(2):
            optimizer.zero_grad()
            kept.append(F.linear(*leaves))
            loss = flat(kept[-1], target)
            assert not reads_first or loss.item() > 0
            loss.backward()
            optimizer.step()
            assert loss.item() > 0
        return kept, leaves

    assert composites_of(program) & JOINED


def test_a_hook_on_the_logits_sees_their_gradient(tier):
    def loss_of(logits, target):
        logits.register_hook(lambda grad: grad.clamp_min(-1e-4))
        return flat(logits, target)

    assert_same_as_cpu(training(loss_of), **CLOSE)


def test_autocast_rounds_the_product_and_no_more(tier):
    def step(selection):
        torch.manual_seed(0)
        *leaves, target = operands("xla")
        with torch_xla.set_composites(selection), torch_xla.composite_report() as report:
            with torch.autocast("xla", torch.bfloat16):
                loss = F.cross_entropy(F.linear(*leaves).flatten(0, 1), target.flatten(), reduction="sum")
            loss.backward()
        assert bool(JOINED & {row.name for row in report}) == (selection == "default")
        return loss.detach().cpu(), [each.grad.cpu() for each in leaves]

    (loss, gradients), (plain_loss, plain_gradients) = step("default"), step("default, linear")
    torch.testing.assert_close(loss, plain_loss, rtol=1e-5, atol=0)
    torch.testing.assert_close(gradients, plain_gradients, rtol=1e-2, atol=1e-3)


def test_all_targets_ignored(tier):
    assert_same_as_cpu(training(lambda z, t: flat(z, torch.full_like(t, -100))), equal_nan=True)


def test_a_bad_target_is_named(tier):
    *leaves, target = operands("xla")
    flat(F.linear(*leaves), target.clamp_min(0) + CLASSES).backward()
    with pytest.raises(IndexError, match=f"{CLASSES}"):
        torch_xla.sync(wait=True)


@pytest.mark.parametrize("selection", ["default, linear", "default, cross_entropy_loss", "cross_entropy_loss", "all"])
def test_an_op_that_the_user_has_listed_stays(selection):
    with torch_xla.set_composites(selection):
        names = composites_of(training(flat))
    assert "composite.cross_entropy_loss" in names
    assert not names & JOINED


@pytest.mark.cpu_platform("the kernel is Python's")
def test_an_op_that_the_user_has_replaced_stays(tier):
    calls = []
    with torch_xla.register_kernel("composite.linear", lambda *given: calls.append(1) or F.linear(*given)):
        assert not composites_of(training(flat)) & JOINED
    assert calls


@pytest.mark.parametrize("how", ["replay", "torch.compile"])
def test_it_fires_in_a_recorded_step(tier, how):
    def program(device):
        *leaves, target = operands(device)

        def loss_of(target):
            return flat(F.linear(*leaves), target, reduction="sum")

        def step(target):
            loss = (torch.compile(loss_of) if (how, device) == ("torch.compile", "xla") else loss_of)(target)
            return loss.detach(), torch.autograd.grad(loss, leaves)

        run = torch_xla.compile(step, replay=True) if (how, device) == ("replay", "xla") else step
        return [run(target.roll(shift)) for shift in range(4)]

    assert how != "replay" or composites_of(program) & JOINED
    assert_same_as_cpu(program, **CLOSE)


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch lacks it")
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("chunked", [False, True])
def test_pytorchs_own_function_is_the_same_op(tier, chunked, reduction):
    def program(device):
        x, weight, _, target = operands(device)
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=64, chunking_method=None) if chunked else None
        loss = F.linear_cross_entropy(x.flatten(0, 1), weight, target.flatten(), reduction=reduction, options=options)
        return loss.detach(), torch.autograd.grad(loss.sum(), [x, weight])

    assert composites_of(program) & JOINED


SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "GPT2LMHeadModel": {"n_embd": 32, "n_layer": 1, "n_head": 2},
    "LlamaForCausalLM": SMALL,
    "BertForMaskedLM": SMALL,
    "T5ForConditionalGeneration": {"d_model": 32, "d_ff": 48, "num_layers": 1, "decoder_start_token_id": 0},
}


@pytest.mark.parametrize("name", MODELS)
def test_it_fires_in_an_unedited_model(name):
    def program(device):
        kind = getattr(transformers, name)
        model = kind(kind.config_class(vocab_size=4099, **MODELS[name])).eval().to(device)
        tokens = torch.randint(4099, (2, 40)).to(device)
        loss = model(tokens, labels=tokens.masked_fill(tokens % 5 == 0, -100)).loss
        loss.backward()
        return loss.detach(), [each.grad for each in model.parameters()]

    names = composites_of(program)
    assert "composite.linear_cross_entropy_backward" in names
    assert "composite.cross_entropy_loss" not in names
