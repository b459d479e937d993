"""Factorizations at sizes and ranks that OpInfo leaves out, CTC loss and assertions. None of them falls back."""

import pytest
import torch
import torch.nn.functional as F
from torch import linalg

import torch_xla
from tests.helpers import assert_matches_eager, assert_same_as_cpu, on_a_plugin


@pytest.fixture(params=["lowered", "platform's", "interpreted"])
def form(request, policy):
    policy("never" if request.param == "interpreted" else "always")
    with torch_xla.builtin_kernels(request.param != "lowered"), torch_xla.strict():
        yield


def whitened(a):
    values, vectors = linalg.eigh(a @ a.mH)
    return vectors * values.rsqrt().unsqueeze(-2) @ vectors.mH


FUNCTIONS = {  # Each is free of a factorization's choice of signs.
    "solve": lambda a: linalg.solve(a, a.mT),
    "inv": linalg.inv,
    "lu": lambda a: linalg.lu(a[..., :20])[1:],
    "det": linalg.det,
    "slogdet": lambda a: linalg.slogdet(a).logabsdet,
    "qr": lambda a: linalg.qr(a[..., :20]),
    "lstsq": lambda a: linalg.lstsq(a[..., :20], a[..., 20:]).solution,
    "eigh": whitened,
    "svd": lambda a: torch.matmul(*linalg.svd(a[..., :20], full_matrices=False)[::2]),
    "pinv": lambda a: linalg.pinv(a[..., :20, :]),
    "matrix_exp": linalg.matrix_exp,
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(form, name, dtype):
    a = torch.randn(2, 37, 37, dtype=dtype) / 12 + torch.eye(37)[torch.randperm(37)]
    assert_matches_eager(FUNCTIONS[name], a)


HARD = {
    "low rank": lambda: torch.randn(90, 3) @ torch.randn(3, 90),
    "zero": lambda: torch.zeros(5, 5),
    "repeated": lambda: linalg.qr(torch.randn(40, 40)).Q,
    "graded": lambda: torch.randn(60, 60) * torch.logspace(0, -12, 60),
    "huge": lambda: torch.randn(9, 9) * 1e30,
    "tiny": lambda: torch.randn(9, 9) * 1e-30,
    "large": lambda: torch.randn(200, 200),
}


@pytest.mark.parametrize("kind", HARD)
def test_factors_are_orthogonal_and_give_the_matrix_back(form, kind):
    a = HARD[kind]()
    u, s, vh, values, vectors, q, r = (
        each.cpu() for x in [a.to("xla")] for each in (*linalg.svd(x), *linalg.eigh(x + x.T), *linalg.qr(x))
    )
    close = {"rtol": 0, "atol": 1e-5 * float(s[0])}
    torch.testing.assert_close([u * s @ vh, vectors * values @ vectors.T / 2, q @ r], [a, (a + a.T) / 2, a], **close)
    torch.testing.assert_close([s, values / 2], [linalg.svdvals(a), linalg.eigvalsh(a + a.T) / 2], **close)
    for factor in (u, vh, vectors, q):
        torch.testing.assert_close(factor.T @ factor, torch.eye(len(a)), rtol=0, atol=2e-5)


@pytest.mark.parametrize("function", [linalg.inv, linalg.cholesky, lambda a: linalg.solve(a, a)])
def test_a_singular_matrix_raises(tier, function):
    read = torch.Tensor.cpu if on_a_plugin() else id  # On the CPU platform the error comes at the call.
    with pytest.raises(linalg.LinAlgError):
        read(function(torch.zeros(3, 3, device="xla")))


def test_an_assertion_raises_at_a_read(tier):
    x = torch.ones(4).to("xla")
    with torch_xla.strict():
        torch._assert_async((x > 0).all(), "not positive")
        assert (x + 1).sum().item() == 8
        torch._assert_async((x < 0).all(), 'not "negative"')
        with pytest.raises(RuntimeError, match='not "negative"'):
            torch_xla.sync(wait=True)


@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("lengths", [tuple, torch.tensor])
def test_ctc_loss(tier, lengths, zero_infinity):
    def program(device):
        logits, targets = torch.randn(50, 4, 6).to(device).requires_grad_(), torch.randint(1, 6, (4, 20)).to(device)
        given = lengths((50, 41, 9, 5 if zero_infinity else 50)), lengths((20, 7, 0, 12))
        loss = F.ctc_loss(logits.log_softmax(2), targets, *given, zero_infinity=zero_infinity)
        return loss.detach(), torch.autograd.grad(loss, logits)

    with torch_xla.strict():
        assert_same_as_cpu(program, rtol=1e-4, atol=1e-5)
