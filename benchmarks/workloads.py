"""The workloads: each is a model, one batch, and a whole training step or a whole generation on it."""

import os
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.parallelism import by_class, divide

Batch = dict[str, torch.Tensor]
BACKENDS = (
    "xla",
    "xla-auto",
    "xla-never",
    "xla-marked",
    "xla-known",
    "xla-compiled",
    "xla-replay",
    "xla-float32",
    "xla-deterministic",
    "eager",
    "inductor",
)
ON_GPU = os.environ.get("PJRT_DEVICE", "").upper() == "CUDA"
PEER_DEVICE = "cuda" if ON_GPU else "cpu"


@dataclass(frozen=True)
class Workload:
    """`build(batch_size)` returns a model and its keyword arguments. The model returns a mapping with a `loss`."""

    build: Callable[[int], tuple[nn.Module, Batch]]
    batch_size: int
    approximate: bool = False  # With dropout, or if it is ill-conditioned, the losses agree only roughly.
    cache: str | None = None  # Set for text generation: transformers' name for the kind of cache.


class MLP(nn.Module):
    """Many small layers, so that a step's time is all overhead."""

    def __init__(self) -> None:
        super().__init__()
        hidden = [layer for _ in range(6) for layer in (nn.Linear(128, 128), nn.LayerNorm(128), nn.GELU())]
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.GELU(), *hidden, nn.Linear(128, 10))

    def forward(self, features: torch.Tensor, labels: torch.Tensor) -> Batch:
        return {"loss": nn.functional.cross_entropy(self.layers(features), labels)}


class LanguageLSTM(nn.Module):
    """Two recurrent layers between an embedding and its inverse."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.lstm, self.head = nn.Embedding(2048, 256), nn.LSTM(256, 256, 2), nn.Linear(256, 2048)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> Batch:
        logits = self.head(self.lstm(self.embedding(input_ids))[0])
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def transformers_model(class_name: str, **config: Any) -> nn.Module:
    """Return a transformers model with random weights."""
    import transformers  # Slow to import, and `mlp` doesn't need it.

    model_class = getattr(transformers, class_name)
    return model_class(model_class.config_class(**config))


def _text(size: int, length: int, vocabulary: int = 8192) -> Batch:
    tokens = torch.randint(vocabulary, (size, length))
    return {"input_ids": tokens, "labels": tokens}


def _images(size: int, side: int = 64) -> Batch:
    return {"pixel_values": torch.randn(size, 3, side, side), "labels": torch.randint(10, (size,))}


_ENCODER = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}


def _mlp(size: int) -> tuple[nn.Module, Batch]:
    return MLP(), {"features": torch.randn(size, 64), "labels": torch.randint(10, (size,))}


def _gpt2(
    size: int, layers: int = 4, width: int = 256, heads: int = 4, vocabulary: int = 8192, length: int = 128
) -> tuple[nn.Module, Batch]:
    shape = {"n_layer": layers, "n_embd": width, "n_head": heads, "vocab_size": vocabulary}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    model = transformers_model(
        "GPT2LMHeadModel", **shape, **no_dropout, use_cache=False, bos_token_id=0, eos_token_id=0
    )
    return model, _text(size, length, vocabulary)


def _prompt(size: int) -> tuple[nn.Module, Batch]:
    model, batch = _distilgpt2(size)
    tokens = batch["input_ids"][:, :16]
    return model, {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


_distilgpt2 = partial(_gpt2, layers=6, width=768, heads=12, vocabulary=50257)


def _llama(size: int, vocabulary: int = 8192) -> tuple[nn.Module, Batch]:
    shape = {**_ENCODER, "intermediate_size": 704, "num_key_value_heads": 2, "vocab_size": vocabulary}
    return transformers_model("LlamaForCausalLM", **shape, use_cache=False), _text(size, 512, vocabulary)


def _bert(size: int) -> tuple[nn.Module, Batch]:
    model = transformers_model("BertForSequenceClassification", **_ENCODER, vocab_size=8192)
    return model, {**_text(size, 128), "labels": torch.randint(2, (size,))}


def _resnet(size: int) -> tuple[nn.Module, Batch]:
    shape = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
    return transformers_model("ResNetForImageClassification", **shape, num_labels=10), _images(size)


def _vit(size: int) -> tuple[nn.Module, Batch]:
    return transformers_model(
        "ViTForImageClassification", **_ENCODER, image_size=64, patch_size=8, num_labels=10
    ), _images(size)


def _t5(size: int) -> tuple[nn.Module, Batch]:
    shape = {"num_layers": 3, "d_model": 256, "d_ff": 1024, "d_kv": 64, "num_heads": 4, "vocab_size": 8192}
    model = transformers_model(
        "T5ForConditionalGeneration", **shape, dropout_rate=0.0, use_cache=False, decoder_start_token_id=0
    )
    return model, {**_text(size, 128), "labels": torch.randint(8192, (size, 64))}


def _lstm(size: int) -> tuple[nn.Module, Batch]:
    return LanguageLSTM(), {name: torch.randint(2048, (100, size)) for name in ("input_ids", "labels")}


def _moe(size: int) -> tuple[nn.Module, Batch]:
    shape = {**_ENCODER, "intermediate_size": 512, "num_key_value_heads": 2, "vocab_size": 8192}
    model = transformers_model("MixtralForCausalLM", **shape, num_local_experts=8, use_cache=False)
    return model, _text(size, 128)


def _mobilenet(size: int) -> tuple[nn.Module, Batch]:
    model = transformers_model("MobileNetV2ForImageClassification", num_labels=10, classifier_dropout_prob=0.0)
    return model, _images(size, 96)


def _convnext(size: int) -> tuple[nn.Module, Batch]:
    shape = {"depths": [2, 2, 4, 2], "hidden_sizes": [48, 96, 192, 384]}
    return transformers_model("ConvNextForImageClassification", **shape, num_labels=10), _images(size, 128)


def _llama_490m(size: int) -> tuple[nn.Module, Batch]:
    shape = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 4}
    model = transformers_model("LlamaForCausalLM", **shape, num_hidden_layers=8, vocab_size=32000, use_cache=False)
    return model, _text(size, 2048, 32000)


def _bert_base(size: int) -> tuple[nn.Module, Batch]:
    model = transformers_model("BertForSequenceClassification")
    return model, {**_text(size, 128, 30522), "labels": torch.randint(2, (size,))}


def _resnet_50(size: int) -> tuple[nn.Module, Batch]:
    return transformers_model("ResNetForImageClassification", num_labels=1000), _images(size, 224)


WORKLOADS = {
    "mlp": Workload(_mlp, 32),
    "gpt2": Workload(_gpt2, 8),
    "llama": Workload(_llama, 2),
    "bert": Workload(_bert, 8, approximate=True),
    "resnet": Workload(_resnet, 16),
    "deep": Workload(partial(_gpt2, layers=12, width=32, heads=2, vocabulary=256, length=16), 2),
    "distilgpt2": Workload(_distilgpt2, 4),
    "llama-128k": Workload(partial(_llama, vocabulary=128_000), 8),
    "vit": Workload(_vit, 16),
    "t5": Workload(_t5, 8),
    "lstm": Workload(_lstm, 16),
    "moe": Workload(_moe, 8),
    "mobilenet": Workload(_mobilenet, 8, approximate=True),
    "convnext": Workload(_convnext, 8),
    "generate-static": Workload(_prompt, 1, cache="static"),
    "generate-growing": Workload(_prompt, 1, cache="dynamic"),
    "gpt2-124m": Workload(partial(_gpt2, layers=12, width=768, heads=12, vocabulary=50257, length=1024), 8),
    "llama-490m": Workload(_llama_490m, 2),
    "bert-base": Workload(_bert_base, 32, approximate=True),
    "resnet-50": Workload(_resnet_50, 64),
}
FOR_GPUS = ("gpt2-124m", "llama-490m", "bert-base", "resnet-50")
STANDARD = FOR_GPUS if ON_GPU else ("mlp", "gpt2", "llama", "bert", "resnet")


def build(name: str, batch_multiplier: float = 1) -> tuple[nn.Module, Batch]:
    """Return a workload's model and batch on the CPU, the same at every call."""
    workload = WORKLOADS[name]
    torch.manual_seed(0)
    model, batch = workload.build(max(1, round(workload.batch_size * batch_multiplier)))
    return model.train(), batch


def steps_in(seconds: float, step: Callable[[], object]) -> int:
    """Run one step, and return how many fit in about this time. All replicas get the same answer."""
    start = time.perf_counter()
    step()
    count = torch.tensor(max(2, round(seconds / (time.perf_counter() - start))))
    if dist.is_initialized():
        dist.broadcast(count, 0)
    return int(count)


class TrainingStep:
    """Calling it runs one step to the end and returns the loss. The baselines get fused AdamW, their fastest.

    In a process group, the model and the batch are divided as `parallelism` says.
    """

    def __init__(
        self, name: str, backend: str, autocast: bool = False, batch_multiplier: float = 1, parallelism: str = "ddp"
    ) -> None:
        on_xla = backend.startswith("xla")
        self.device = "xla" if on_xla else PEER_DEVICE
        self._sync: Callable[[], None] = lambda: None
        model, batch = build(name, batch_multiplier)
        if on_xla:
            import torch_xla

            self._sync = torch_xla.sync
            if backend == "xla-deterministic":  # What most recipes for seeding set.
                torch.backends.cudnn.deterministic = True
            if backend == "xla-marked":  # Measures the cost of user composites, by making each norm one.
                norms = {type(module) for module in model.modules() if "Norm" in type(module).__name__}
                torch_xla.mark_composites(model, dict.fromkeys(norms, "benchmark.norm"))
            if backend == "xla-known":  # And that of checking the layers that `mark_composites` knows.
                torch_xla.mark_composites(model)
        if self.device == "cuda" and "pixel_values" in batch:  # cuDNN's fastest order.
            model.to(memory_format=torch.channels_last)
            batch["pixel_values"] = batch["pixel_values"].to(memory_format=torch.channels_last)
        self.model = model.to(self.device)
        if dist.is_initialized():
            self.model, batch = divide(self.model, batch, parallelism, self.device)
        self.batch = {key: value.to(self.device) for key, value in batch.items()}
        self.optimizer = torch.optim.AdamW(by_class(self.model.parameters()), lr=1e-4, fused=None if on_xla else True)
        compiler = {"inductor": "inductor", "xla-compiled": "openxla"}.get(backend)
        self._forward = torch.compile(self.model, backend=compiler) if compiler else self.model
        self._autocast = autocast and backend != "xla-float32"  # The float32 baseline for autocast.
        self._train = torch_xla.compile(self._step, replay=True) if backend == "xla-replay" else self._step
        self.recording_seconds = 0.0
        self._sync()

    def _step(self, batch: Batch) -> torch.Tensor:
        self.optimizer.zero_grad()
        with torch.autocast(self.device, torch.bfloat16, enabled=self._autocast):
            loss = self._forward(**batch)["loss"]
        loss.backward()
        self.optimizer.step()
        return loss

    def record(self) -> torch.Tensor:
        """Do the part of a step that comes before the sync, and return the loss. A replay includes its launch."""
        return self._train(self.batch)

    def launch(self) -> torch.Tensor:
        """Start a step, and return its loss."""
        start = time.perf_counter()
        loss = self.record()
        self.recording_seconds = time.perf_counter() - start
        self._sync()
        return loss

    def __call__(self) -> float:
        return self.launch().item()


class Generation:
    """Calling it generates 48 tokens greedily. It returns a checksum of them, which takes the place of a loss."""

    recording_seconds = 0.0  # It is not measured, since recording and running alternate.

    def __init__(self, name: str, backend: str, autocast: bool = False, batch_multiplier: float = 1) -> None:
        self.device = "xla" if backend.startswith("xla") else PEER_DEVICE
        model, batch = build(name, batch_multiplier)
        self._autocast = autocast
        self._generate = partial(
            model.eval().to(self.device).generate,
            **{key: value.to(self.device) for key, value in batch.items()},
            min_new_tokens=48,
            max_new_tokens=48,
            do_sample=False,
            use_cache=True,
            pad_token_id=0,
            cache_implementation=WORKLOADS[name].cache,
        )

    def __call__(self) -> float:
        with torch.autocast(self.device, torch.bfloat16, enabled=self._autocast):
            return float(zlib.crc32(self._generate().cpu().numpy().tobytes()))
