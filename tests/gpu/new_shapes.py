"""The GPU check's jobs whose shapes change at each step, with default settings, beside eager on the same device.

Each runs in a new process, and its time includes the first step and any compiles.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks.report import table

SMALL = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}


def bert(device, small):
    """40 steps of BERT base, on 32 sequences of 64 to 128 tokens, under bfloat16 autocast."""
    import transformers

    sizes = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0} | (SMALL if small else {})
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
    yield
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 1e-5)
    for length in (64 + torch.randperm(65)[:40]).tolist():
        ids, labels = torch.randint(1000, (32, length)), torch.randint(2, (32,))
        mask = torch.arange(length) < torch.randint(length // 2, length + 1, (32, 1))
        with torch.autocast(device, torch.bfloat16):
            loss = model(ids.to(device), mask.to(device), labels=labels.to(device)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def generate(device, small):
    """64 tokens of an 8-layer Llama of width 1,024, for each of three prompts."""
    import transformers

    sizes = SMALL if small else {"num_hidden_layers": 8, "hidden_size": 1024, "intermediate_size": 2816}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**{"num_attention_heads": 16} | sizes)).eval()
    yield
    for length in (20, 33, 47):
        prompt = torch.randint(1000, (1, length)).to(device)
        yield from model.to(device).generate(prompt, min_new_tokens=64, max_new_tokens=64, do_sample=False)[0].tolist()


def run(name, device, small):
    torch.manual_seed(0)
    job = globals()[name](device, small)
    next(job)
    start = time.perf_counter()
    values = list(job)
    seconds, compiles = time.perf_counter() - start, 0
    if device == "xla":
        from torch_xla.debug import metrics

        compiles = sum((metrics.metric_data(f"{kind}CompileTime") or [0])[0] for kind in ("", "SingleOp"))
    print(json.dumps([seconds, values, compiles]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--small", action="store_true", help="small models, beside eager on the CPU")
    options, rows = parser.parse_args(), []

    def measure(name, device):
        call = f"from tests.gpu.new_shapes import run; run({name!r}, {device!r}, {options.small})"
        return json.loads(subprocess.check_output([sys.executable, "-c", call]).splitlines()[-1])

    for job in (bert, generate):
        (eager, expected, _), (ours, values, compiles) = (
            measure(job.__name__, device) for device in ("cpu" if options.small else "cuda", "xla")
        )
        times = {"Eager, s": f"{eager:.2f}", "Ours, s": f"{ours:.2f}", "Ours over eager": f"{ours / eager:.2f}"}
        rows.append({"Job": job.__doc__, **times, "Compiles waited for": str(compiles)})
        (options.folder / "workload-new-shapes.md").write_text(table(rows))
        torch.testing.assert_close(values, expected, rtol=0, atol=5e-2)


if __name__ == "__main__":
    main()
