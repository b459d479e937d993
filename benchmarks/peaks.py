"""Measure the peak memory of two training steps, less that of the imports. Each figure is from a new process."""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from benchmarks import machine, report, workloads

TIERS = {"Interpreted": "never", "Compiled": "always"}


def peak_and_loss(name: str, policy: str | None, multiplier: float) -> tuple[float, float]:
    from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401

    import torch_xla

    torch_xla.compile_policy(policy or "auto")
    imports = machine.memory_mib()
    step = workloads.TrainingStep(name, "xla" if policy else "eager", batch_multiplier=multiplier)
    losses = [step() for _ in range(2)]
    return machine.memory_mib(peak=True) - imports, losses[-1]


def measure(name: str, multiplier: float, with_eager: bool) -> dict[str, str]:
    def run(policy: str | None) -> tuple[float, float]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(peak_and_loss, name, policy, multiplier).result()

    runs = {tier: run(policy) for tier, policy in TIERS.items()}
    eager, expected = run(None) if with_eager else (0, runs["Interpreted"][1])
    assert all(abs(loss - expected) < 1e-3 * expected for _, loss in runs.values()), runs
    row = {"Workload": f"`{name}`", "Tokens": f"{workloads.build(name, multiplier)[1]['input_ids'].numel():,}"}
    row |= {
        f"{tier}, MiB": f"{mib:,.0f}" + (f" (**{mib / eager:.2f}**)" if eager else "")
        for tier, (mib, _) in runs.items()
    }
    return row | {"Eager, MiB": f"{eager:,.0f}" if eager else "does not fit"}


def fits_in_eager(name: str, multiplier: float) -> bool:
    """Eager holds the logits about four times."""
    model, batch = workloads.build(name, multiplier)
    return 16 * batch["input_ids"].numel() * model.config.vocab_size < os.sysconf("SC_PHYS_PAGES") * os.sysconf(
        "SC_PAGESIZE"
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.peaks", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["distilgpt2", "llama-128k"], help="language models")
    parser.add_argument("--batch-multipliers", nargs="+", type=float, default=[1, 10], metavar="X")
    args = parser.parse_args()
    cases = [(name, multiplier) for name in args.workloads for multiplier in args.batch_multipliers]
    print(f"{machine.describe()}.\n\n{report.table([measure(*case, fits_in_eager(*case)) for case in cases])}")


if __name__ == "__main__":
    main()
