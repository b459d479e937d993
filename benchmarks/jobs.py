"""Whole jobs, written as users write them. `python -m benchmarks.jobs NAME DEVICE` runs one, and prints a JSON line.

A job does its imports, calls `start`, and returns numbers by which two devices can be compared. So dropout is off, and
random data is drawn on the CPU.
"""

import contextlib
import json
import random
import re
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import machine

ENCODER, CHAT_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ("What is gravity?", "Write one sentence about the sea, please.", "Name three colours.", "Why sleep?")

Start = Callable[[], None]
Job = Callable[[str, Start], list[float]]
JOBS: dict[str, Job] = {}


def job(function: Job) -> Job:
    JOBS[function.__name__] = function
    return function


def _sentences(count: int) -> list[str]:
    text = " ".join(word for key in sorted(topics) for word in topics[key].split())
    usable = {
        each for each in re.split(r"(?<=[.?]) ", text) if 20 < len(each) < 300 and not re.search(r"\*\*|--", each)
    }
    return random.Random(0).sample(sorted(usable), count)


def _update(optimizer: torch.optim.Optimizer, loss: Tensor) -> float:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


@job
def trainer_dynamic(device: str, start: Start) -> list[float]:
    """transformers' Trainer with dynamic padding: 8 steps, with evaluation and checkpoints."""
    from transformers import AutoModelForSequenceClassification as Classifier
    from transformers import AutoTokenizer, DataCollatorWithPadding, Trainer, TrainingArguments

    start()
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    model = Classifier.from_pretrained(
        ENCODER, num_hidden_layers=2, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    )
    rows = [dict(tokenizer(text, truncation=True, max_length=96), labels=int('"' in text)) for text in _sentences(72)]
    with tempfile.TemporaryDirectory() as folder:
        schedule = {"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 4, "save_steps": 4}
        arguments = TrainingArguments(folder, num_train_epochs=1, report_to=[], disable_tqdm=True, **schedule)
        trainer = Trainer(model, arguments, DataCollatorWithPadding(tokenizer), rows[:60], rows[60:])
        trainer.train()
    assert model.device.type == device
    return [row[key] for row in trainer.state.log_history for key in ("loss", "eval_loss") if key in row]


@job
def trl_sft(device: str, start: Start) -> list[float]:
    """TRL's supervised fine-tuning: 8 steps of four of SmolLM2-135M's layers."""
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    start()
    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    model = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32, num_hidden_layers=4)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no"}
        arguments = SFTConfig(folder, max_steps=8, per_device_train_batch_size=4, bf16=False, logging_steps=1, **quiet)
        data = Dataset.from_dict({"text": _sentences(32)})
        trainer = SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer)
        trainer.train()
    assert model.device.type == device
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


def _chat(device: str, start: Start, questions: int, **options: object) -> list[float]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    start()
    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    model = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32).to(device)
    tokens: list[float] = []
    for question in QUESTIONS[:questions]:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        tokens += model.generate(**inputs.to(device), **options)[0].tolist()
    return tokens


@job
def generate_default(device: str, start: Start) -> list[float]:
    """16 tokens of SmolLM2-135M, with the growing cache."""
    return _chat(device, start, 2, max_new_tokens=8)


@job
def generate_static(device: str, start: Start) -> list[float]:
    """32 tokens for each of four prompts, with a static cache."""
    return _chat(device, start, 4, min_new_tokens=32, max_new_tokens=32, cache_implementation="static")


@job
def encode(device: str, start: Start) -> list[float]:
    """sentence-transformers: a corpus, twice, then eight queries."""
    from sentence_transformers import SentenceTransformer

    start()
    model, text = SentenceTransformer(ENCODER, device=device), _sentences(1012)
    corpus = model.encode(text[:256], convert_to_tensor=True)
    values = [corpus.abs().mean().item(), *model.encode(text[:256])[:3, 0].tolist()]
    queries = (model.encode(query, convert_to_tensor=True) for query in text[1004:])
    return values + [model.similarity(query, corpus).topk(1).indices.item() for query in queries]


@job
def convnext(device: str, start: Start) -> list[float]:
    """8 steps of a small ConvNeXt."""
    from transformers import ConvNextConfig, ConvNextForImageClassification

    start()
    model = ConvNextForImageClassification(ConvNextConfig(hidden_sizes=[40, 80, 160, 320], depths=[2] * 4)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    images, labels = torch.randn(8, 3, 128, 128), torch.randint(2, (8,))
    return [_update(optimizer, model(images.to(device), labels=labels.to(device)).loss) for _ in range(8)]


@job
def steady(device: str, start: Start) -> list[float]:
    """150 steps of a small GPT-2 at one shape."""
    from transformers import GPT2Config, GPT2LMHeadModel

    start()
    config = GPT2Config(n_layer=4, n_embd=128, n_head=4, vocab_size=2048, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    model = GPT2LMHeadModel(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    batches = (torch.randint(2048, (8, 128)).to(device) for _ in range(150))
    return [_update(optimizer, model(ids, labels=ids).loss) for ids in batches]


@job
def pinn(device: str, start: Start) -> list[float]:
    """Burgers' equation, with second derivatives: 105 steps of Adam, then L-BFGS."""
    start()
    hidden = [layer for width in (2, 64, 64) for layer in (nn.Linear(width, 64), nn.Tanh())]
    net = nn.Sequential(*hidden, nn.Linear(64, 1)).to(device)
    x, t = (each.to(device).requires_grad_() for each in (torch.rand(2000, 1) * 2 - 1, torch.rand(2000, 1)))
    x0 = torch.linspace(-1, 1, 100, device=device)[:, None]

    def derivative(of: Tensor, by: Tensor) -> Tensor:
        return torch.autograd.grad(of, by, torch.ones_like(of), create_graph=True)[0]

    def closure() -> Tensor:
        net.zero_grad()
        u = net(torch.cat([x, t], 1))
        slope = derivative(u, x)
        residual = derivative(u, t) + u * slope - 0.01 / torch.pi * derivative(slope, x)
        loss = residual.pow(2).mean() + F.mse_loss(net(torch.cat([x0, 0 * x0], 1)), -torch.sin(torch.pi * x0))
        loss.backward()
        return loss

    adam = torch.optim.Adam(net.parameters())
    losses = [adam.step(closure).item() for _ in range(105)]
    torch.optim.LBFGS(net.parameters(), max_iter=10, line_search_fn="strong_wolfe").step(closure)
    return [*losses, closure().item()]


@job
def gnn(device: str, start: Start) -> list[float]:
    """torch_geometric: a GCN on one graph with a mask, then on batches of small graphs."""
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader
    from torch_geometric.nn import GCNConv, global_mean_pool

    def graph(nodes: int, labels: int) -> Data:
        return Data(torch.randn(nodes, 64), torch.randint(nodes, (2, 4 * nodes)), y=torch.randint(7, (labels,)))

    def net(data: Data) -> Tensor:
        return second(first(data.x, data.edge_index).relu(), data.edge_index)

    start()
    first, second = GCNConv(64, 64).to(device), GCNConv(64, 7).to(device)
    optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()], 0.01)
    data, mask = graph(2708, 2708).to(device), (torch.rand(2708) < 0.1).to(device)
    losses = [_update(optimizer, F.cross_entropy(net(data)[mask], data.y[mask])) for _ in range(53)]
    for batch in DataLoader([graph(int(nodes), 1) for nodes in torch.randint(10, 30, (256,))], 32):
        batch.to(device)
        losses.append(_update(optimizer, F.cross_entropy(global_mean_pool(net(batch), batch.batch), batch.y)))
    return losses


@job
def episodes(device: str, start: Start) -> list[float]:
    """REINFORCE: 60 episodes of different lengths, with a host read for each action."""
    start()
    policy = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 2), nn.Softmax(1)).to(device)
    optimizer, chance, losses = torch.optim.Adam(policy.parameters(), 1e-3), random.Random(0), []
    for _ in range(60):
        state, log_probabilities, rewards = torch.randn(1, 4), [], []
        for _ in range(chance.randint(10, 100)):
            actions = torch.distributions.Categorical(policy(state.to(device)))
            action = (actions.probs[:, 1] > chance.random()).long()
            log_probabilities.append(actions.log_prob(action))
            state = 0.9 * state + (action.item() - 0.5) * torch.randn(1, 4)
            rewards.append(-float(state.square().sum()))
        returns = torch.tensor(rewards).to(device).flip(0).cumsum(0).flip(0)
        advantages = (returns - returns.mean()) / returns.std()
        losses.append(_update(optimizer, -(torch.cat(log_probabilities) * advantages).mean()))
    return losses


@job
def detection(device: str, start: Start) -> list[float]:
    """A detector's loss: 30 steps, with anchors matched to another number of boxes in each image."""

    def overlaps(a: Tensor, b: Tensor) -> Tensor:
        shared = (torch.min(a[:, None, 2:], b[:, 2:]) - torch.max(a[:, None, :2], b[:, :2])).clamp(min=0).prod(2)
        return shared / ((a[:, 2:] - a[:, :2]).prod(1)[:, None] + (b[:, 2:] - b[:, :2]).prod(1) - shared)

    def image_loss(predicted: Tensor) -> Tensor:
        corners = torch.rand(int(torch.randint(1, 12, ())), 2) * 96
        boxes = torch.cat([corners, corners + 16 + torch.rand_like(corners) * 16], 1).to(device)
        best, matched = overlaps(anchors, boxes).max(1)
        positive = best > 0.4
        counted = (positive | (best < 0.2)).nonzero()[:, 0]
        offsets = (boxes[matched[positive]] - anchors[positive]) / 24
        placing = F.smooth_l1_loss(predicted[positive, 1:], offsets, reduction="sum") / positive.sum().clamp(min=1)
        return placing + F.binary_cross_entropy_with_logits(predicted[counted, 0], positive[counted].float())

    start()
    stages = ((3, 32, 2), (32, 64, 2), (64, 128, 2), (128, 128, 1))
    blocks = [(nn.Conv2d(a, b, 3, stride, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b, stride in stages]
    net = nn.Sequential(*(layer for block in blocks for layer in block), nn.Conv2d(128, 5, 1)).to(device)
    centres = torch.cartesian_prod(*[torch.arange(4.0, 128, 8, device=device)] * 2)
    anchors = torch.cat([centres - 12, centres + 12], 1)
    optimizer, losses = torch.optim.SGD(net.parameters(), 1e-3, momentum=0.9), []
    for _ in range(30):
        predictions = net(torch.randn(8, 3, 128, 128).to(device)).flatten(2).mT
        losses.append(_update(optimizer, torch.stack([image_loss(each) for each in predictions]).mean()))
    return losses


@job
def notebook(device: str, start: Start) -> list[float]:
    """Poking at tensors: 28 expressions, each printed."""
    start()
    x, labels = torch.randn(200, 16).to(device), torch.randint(5, (200,)).to(device)
    cells = """x; x[0]; x[:3, :4]; x.mean(0); x.std(); x.abs().max(); (x > 0).float().mean(); x[x > 2]; labels.unique();
        labels.bincount(); x[labels == 1].mean(0); x[labels == 2].mean(0); x.T @ x; torch.corrcoef(x.T)[0];
        x.sort(0).values[:2]; x.quantile(0.9); x.median(); x.histc(10); torch.linalg.svdvals(x);
        x.norm(dim=1).topk(3).values; F.one_hot(labels).sum(0); torch.cdist(x[:4], x[:4]); x.softmax(1)[0];
        x.isnan().any(); x.sum(); x.half()[0]; x.double().sum(); torch.fft.rfft(x[0])"""
    values = []
    for cell in cells.split(";"):
        result = eval(cell.strip(), {"torch": torch, "F": F, "x": x, "labels": labels})
        print(result)
        values.append(result.cpu().cdouble().abs().mean().item())
    return values


def _rows(count: int, device: str, start: Start) -> list[float]:
    """A replay buffer with rows of 4 KB: 20,000 steps that each add to one row, set another and read a sample."""
    table, row = torch.ones(count, 1024, device=device), torch.ones(1024, device=device)
    total = 0.0
    for i in range(20_001):
        table[i] += row
        table[i + 1] = row * i
        total += table[(torch.arange(8) * i // 8).to(device)].mean().item()
        if i == 0:  # What the first step imports would hide the others.
            start()
    return [total]


def _views(count: int, device: str, start: Start) -> list[float]:
    """Taking batches off the front of a tensor, each from what is left of it."""
    rest = torch.arange(8.0 * count).to(device)
    total = rest[:8].sum().item()
    start()
    while len(rest):
        batch, rest = rest[:8], rest[8:]
        total += batch.sum().item()
    return [total]


JOBS |= {"rows": partial(_rows, 25_000), "rows_10x": partial(_rows, 250_000)}
JOBS |= {"views": partial(_views, 4_000), "views_10x": partial(_views, 40_000)}


def _main(name: str, device: str) -> None:
    starts = []

    def start() -> None:
        torch.manual_seed(0)
        starts.append(time.perf_counter())

    with contextlib.redirect_stdout(sys.stderr):
        values = JOBS[name](device, start)
    seconds, compiles = time.perf_counter() - starts[0], 0
    if device == "xla":
        from torch_xla.debug import metrics

        compiles = sum((metrics.metric_data(f"{kind}CompileTime") or [0])[0] for kind in ("", "SingleOp"))
    print(
        json.dumps({"seconds": seconds, "values": values, "compiles": compiles, "mib": machine.memory_mib(peak=True)})
    )


if __name__ == "__main__":
    _main(*sys.argv[1:])
