"""Train a GPT-2 on the xla device, and compare its step time with eager PyTorch's.

By default a small model learns a short story byte by byte, offline. With --model, a pretrained one is fine-tuned.
With PJRT_DEVICE=CUDA it trains on a GPU, and so does eager PyTorch if it is a CUDA build.
"""

import argparse
import copy
import math
import statistics
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from tqdm import tqdm

import torch_xla
from torch_xla.debug import metrics

STORY = Path(__file__).with_name("lapis.txt")
WARM_UP_STEPS = 2  # Each of them compiles: the first step makes the optimizer's state, and the second uses it.
EAGER_STEPS = 8


@dataclass
class History:
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)

    def step_seconds(self) -> float:
        return statistics.median(self.seconds[WARM_UP_STEPS:])


def train(model: torch.nn.Module, batches: torch.Tensor, device: str, lr: float, autocast: bool = False) -> History:
    """Take one step on each batch. Only the call to `sync` is specific to the xla device."""
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, fused=True)
    history = History()
    with tqdm(batches, desc="xla" if device == "xla" else "eager", unit="step", disable=None) as progress:
        for batch in progress:
            start = time.perf_counter()
            tokens = batch.to(device)
            optimizer.zero_grad()
            with torch.autocast(device, enabled=autocast):
                loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            if device == "xla":
                torch_xla.sync()
            history.losses.append(loss.item())
            history.seconds.append(time.perf_counter() - start)
            progress.set_postfix(loss=f"{history.losses[-1]:.3f}", refresh=False)
    return history


def read_text(path: Path, encoding: str = "utf-8") -> str:
    """Return the file's text, without a byte order mark. Raise `ValueError` if it is unreadable or empty."""
    try:
        text = path.read_text(encoding).removeprefix("\ufeff")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ValueError(f"{path} is not {encoding} text; name its encoding with --encoding, such as cp1252") from None
    except LookupError:
        raise ValueError(f"--encoding is {encoding!r}, which is no text encoding; try utf-16 or cp1252") from None
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text


def small_model(text: str, length: int) -> tuple[transformers.PreTrainedModel, list[int]]:
    """Return a new model whose tokens are bytes, and the text's tokens."""
    shape = {"n_layer": 4, "n_embd": 128, "n_head": 4, "vocab_size": 256, "n_positions": length}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(**shape, **no_dropout, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config), list(text.encode())


def pretrained_model(
    name: str, dropout: bool
) -> tuple[transformers.PreTrainedModel, transformers.PreTrainedTokenizerBase]:
    """Return a model from the Hugging Face Hub or a folder, in float32, and its tokenizer."""
    if name.startswith((".", "/")) and not Path(name).is_dir():
        raise ValueError(f"there is no folder {name}")
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        if not dropout:
            rates = [key for key, value in config.to_dict().items() if "drop" in key and isinstance(value, float)]
            config.update(dict.fromkeys(rates, 0.0))
        model = transformers.AutoModelForCausalLM.from_pretrained(name, config=config, dtype=torch.float32)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load {name} as a causal language model: {str(error).splitlines()[0]}") from error


def draw_batches(tokens: list[int], steps: int, batch_size: int, length: int) -> torch.Tensor:
    """Return random windows of the text, shaped `[steps, batch_size, length]`."""
    if len(tokens) < length:
        raise ValueError(
            f"the text has {len(tokens)} tokens and --length is {length}; give more text or a lower length"
        )
    windows = torch.tensor(tokens).unfold(0, length, 1)
    return windows[torch.randint(len(windows), (steps, batch_size))]


def counter_list(*prefixes: str) -> str:
    """List the names of the counters that have one of the prefixes, with the prefix removed."""
    names = {name.removeprefix(p) for name in metrics.counter_names() for p in prefixes if name.startswith(p)}
    return ", ".join(sorted(names)) or "none"


def report(history: History, eager: History | None, autocast: bool) -> None:
    rows = {"Loss": f"{history.losses[0]:.4f} at step 1, {history.losses[-1]:.4f} at step {len(history.losses)}"}
    if eager:
        step = len(eager.losses)
        rows["Beside eager"] = f"{history.losses[step - 1]:.4f} at step {step}, where eager has {eager.losses[-1]:.4f}"
    if len(history.seconds) > WARM_UP_STEPS:
        rows["Step time"] = f"{history.step_seconds() * 1e3:.1f} ms in {'bfloat16' if autocast else 'float32'}"
        if eager:
            speed = eager.step_seconds() / history.step_seconds()
            rows["Step time"] += f"; eager takes {eager.step_seconds() * 1e3:.1f} ms in float32 (speed: {speed:.2f}x)"
    compiles, nanoseconds, _ = metrics.metric_data("CompileTime") or (0, 0, ())
    rows["Compiles"] = f"{compiles}, in {nanoseconds / 1e9:.1f} s"
    rows["Composites"] = counter_list("Composite::composite.", "Kernel::composite.")  # A kernel replaces a composite.
    rows["Kernels"] = counter_list("Kernel::composite.")
    rows["Fallbacks"] = counter_list("aten::")
    for label, text in rows.items():
        print(f"{label + ':':<14}{text}")


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", help="a pretrained causal language model, by name or folder, such as distilbert/distilgpt2")
    add("--text", type=Path, default=STORY, metavar="FILE", help="the text to learn (default: a short story)")
    add("--encoding", default="utf-8", help="the file's encoding, such as utf-16 or cp1252 (default: utf-8)")
    add("--autocast", action="store_true", help="compute in bfloat16 where that is safe")
    add("--steps", type=int, help="default: 300, or 20 with --model")
    add("--batch-size", type=int, help="sequences in a step (default: 8, or 2 with --model)")
    add("--length", type=int, default=128, help="tokens in a sequence (default: 128)")
    add("--lr", type=float, help="AdamW's learning rate (default: 1e-3, or 5e-5 with --model)")
    add("--dropout", action="store_true", help="keep the pretrained model's dropout; losses then differ from eager's")
    add("--seed", type=int, default=0, help="for the weights and the batches (default: 0)")
    add("--no-eager", action="store_true", help="skip the comparison with eager PyTorch")
    add("--save", type=Path, metavar="FOLDER", help="where to save the trained model")
    args = parser.parse_args(argv)
    for name, (small, pretrained) in {"steps": (300, 20), "batch_size": (8, 2), "lr": (1e-3, 5e-5)}.items():
        if getattr(args, name) is None:
            setattr(args, name, pretrained if args.model else small)
        if not 0 < getattr(args, name) < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be positive")
    if args.length < 2:
        parser.error("--length must be at least 2")
    if not 0 <= args.seed < 2**63:
        parser.error("--seed must be from 0 to 2**63 - 1")
    if args.dropout and not args.model:
        parser.error("--dropout needs --model")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    transformers.logging.set_verbosity_error()
    torch.manual_seed(args.seed)
    try:
        text, tokenizer = read_text(args.text, args.encoding), None
        if args.model:
            model, tokenizer = pretrained_model(args.model, args.dropout)
            tokens = tokenizer(text)["input_ids"]
        else:
            model, tokens = small_model(text, args.length)
        if args.length > (limit := getattr(model.config, "max_position_embeddings", args.length)):
            raise ValueError(f"--length is {args.length}, and {args.model} takes at most {limit} tokens")
        batches = draw_batches(tokens, args.steps, args.batch_size, args.length)
        if args.save:
            args.save.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")

    size = f"{model.num_parameters() / 1e6:.1f}M parameters"
    print(f"Training {args.model or 'a small GPT-2'} ({size}) on {len(tokens):,} tokens.", flush=True)
    peer = "cuda" if torch_xla.runtime.device_type() == "CUDA" and torch.cuda.is_available() else "cpu"
    eager = None if args.no_eager else train(copy.deepcopy(model), batches[:EAGER_STEPS], peer, args.lr)
    metrics.clear_all()
    report(train(model, batches, "xla", args.lr, args.autocast), eager, args.autocast)
    if args.save:
        model.cpu().save_pretrained(args.save)
        if tokenizer is not None:
            tokenizer.save_pretrained(args.save)
        print(f"Saved to {args.save}.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
