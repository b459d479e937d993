"""Time `flex_attention` beside Inductor's, on a sliding window and on packed documents.

Inductor has no backward pass for it on the CPU, so ours is compared with our forward pass.
"""

import argparse
import statistics
from collections.abc import Callable

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import torch_xla
from benchmarks import machine, report

HEADS, FEATURES, WINDOW, DOCUMENT = 8, 64, 256, 512


def masks(tokens: int, device: str) -> dict[str, Callable[..., torch.Tensor]]:
    ends = torch.rand(tokens, generator=torch.Generator().manual_seed(0)) < 1 / DOCUMENT
    documents = ends.cumsum(0).to(device)
    return {
        "Sliding window": lambda b, h, q, k: (q >= k) & (q - k < WINDOW),
        "Packed documents": lambda b, h, q, k: (q >= k) & (documents[q] == documents[k]),
    }


def passes(name: str, tokens: int, device: str) -> list[Callable[[], torch.Tensor]]:
    """Return the forward pass and, on the xla device, both passes. Each waits for its result."""
    torch.manual_seed(0)
    inputs = [torch.randn(1, HEADS, tokens, FEATURES).to(device) for _ in range(4)]
    blocks = torch.compile(create_block_mask)(masks(tokens, "cpu")[name], None, None, tokens, tokens, "cpu").to(device)
    blocks.mask_mod = masks(tokens, device)[name]
    attend = torch.compile(flex_attention, dynamic=False)

    def run(trains: bool) -> torch.Tensor:
        operands = [each.detach().requires_grad_(trains) for each in inputs[:3]]
        output = attend(*operands, block_mask=blocks)
        if trains:
            output.backward(inputs[3])
        torch_xla.sync(wait=True)
        return output

    return [lambda trains=trains: run(trains) for trains in (False, True)[: 1 + (device == "xla")]]


def warm_seconds_of(call: Callable[[], object]) -> float:
    machine.wait_until_idle()
    call()
    return machine.seconds_of(call)


def measure(name: str, tokens: int, rounds: int) -> dict[str, str]:
    torch.compiler.reset()  # Past its limit of recompiles, Dynamo would run the peer uncompiled.
    calls = [*passes(name, tokens, "cpu"), *passes(name, tokens, "xla")]
    torch.testing.assert_close(calls[1]().cpu(), calls[0](), rtol=1e-3, atol=1e-4)
    times = [[warm_seconds_of(call) for call in calls] for _ in range(rounds)]
    columns = {
        "Forward, speed over Inductor": [theirs / ours for theirs, ours, _ in times],
        "Backward, over forward": [both / ours - 1 for _, ours, both in times],
        "Forward, ms": [ours * 1e3 for _, ours, _ in times],
    }
    return {"Mask": name, "Tokens": f"{tokens:,}"} | {key: f"{statistics.median(v):.2f}" for key, v in columns.items()}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sparse_attention", description=__doc__)
    parser.add_argument("tokens", nargs="*", type=int, default=[4096, 40_960])
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    rows = [measure(name, tokens, args.rounds) for tokens in args.tokens for name in masks(1, "cpu")]
    print(f"{machine.describe()}, {args.rounds} rounds.\n\n{report.table(rows)}")


if __name__ == "__main__":
    main()
