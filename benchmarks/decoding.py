"""Time the decoding of one sequence by transformers' `generate`, as a share of the memory's bandwidth.

A token must read each weight once. Its time is the difference between a long and a short generation, with default
settings. The bandwidth is the best that PyTorch's sum and matrix-vector product reach in the same round.
"""

import argparse
import copy
import statistics
from functools import partial

import torch
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from benchmarks import machine, report, workloads
from benchmarks.machine import seconds_of

SHORT, LONG = 2, 18
WEIGHT_BYTES = {"float32": 4, "bfloat16": 2, "int8": 1}


@torch.no_grad()
def on_the_device(model: nn.Module, kind: str, token: torch.Tensor) -> nn.Module:
    """Return a copy with that kind of weights, whose logits have been compared with eager's."""
    model = copy.deepcopy(model).to(torch.bfloat16 if kind == "bfloat16" else torch.float32)
    if kind == "int8":
        quantize_(model, Int8WeightOnlyConfig())
    eager, ours = model(token).logits, model.to("xla")(token.to("xla")).logits
    torch.testing.assert_close(ours.cpu(), eager, rtol=0, atol=0.1 if kind == "bfloat16" else 1e-3)
    return model


def seconds_per_token(model: nn.Module, prompt: torch.Tensor) -> float:
    def generate(count: int) -> None:
        model.generate(prompt, min_new_tokens=count, max_new_tokens=count, use_cache=True, pad_token_id=0).cpu()

    return (seconds_of(partial(generate, LONG)) - seconds_of(partial(generate, SHORT))) / (LONG - SHORT)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.decoding", description=__doc__)
    parser.add_argument("workload", nargs="?", default="llama-490m", choices=workloads.WORKLOADS)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    model, batch = workloads.build(args.workload)
    prompt, matrix = batch["input_ids"][:1, :8], torch.ones(1 << 16, 1 << 12)
    weights = sum(each.weight.numel() for each in model.eval().modules() if isinstance(each, nn.Linear))
    models = {kind: on_the_device(model, kind, prompt[:, :1]) for kind in WEIGHT_BYTES}
    rounds, bandwidths = [], []
    for _ in range(args.rounds):
        bandwidths.append(matrix.nbytes / min(map(seconds_of, [matrix.sum, partial(matrix.mv, matrix[0])] * 2)))
        rounds.append({kind: seconds_per_token(each, prompt.to("xla")) for kind, each in models.items()})

    def row(kind: str) -> dict[str, str]:
        ours = [times[kind] for times in rounds]
        share = statistics.median(weights * WEIGHT_BYTES[kind] / a / b for a, b in zip(ours, bandwidths, strict=True))
        speed = report.spread([times["float32"] / times[kind] for times in rounds])
        costs = {"Weights": kind, "A token, ms": f"{statistics.median(ours) * 1e3:.1f}"}
        return costs | {"Share of the bandwidth": f"{share:.0%}", "Speed over our float32": speed}

    print(f"{machine.describe()}, {args.rounds} rounds. Bandwidth: {statistics.median(bandwidths) / 1e9:.0f} GB/s.\n")
    print(report.table([row(kind) for kind in WEIGHT_BYTES]))


if __name__ == "__main__":
    main()
