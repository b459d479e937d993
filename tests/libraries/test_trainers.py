"""What users see of transformers' `Trainer` and TRL, and libraries that choose the device themselves."""

import copy

import pytest
import torch
from torch.testing import assert_close

pytestmark = pytest.mark.slow
WORDS = ["<pad>", "<end>", "a", "b", "c", "d"]


def tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def model_of(kind):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    return getattr(transformers, kind)(getattr(transformers, kind).config_class(vocab_size=len(WORDS), **sizes))


@pytest.mark.selects_by_mask
def test_trl_logs_shows_progress_and_saves_as_on_the_cpu(tmp_path, capsys):
    import datasets
    import trl

    data, start = (
        datasets.Dataset.from_dict({"text": ["a b c", "d c b a", "b b", "c a d"]}),
        model_of("LlamaForCausalLM"),
    )
    runs = []
    for use_cpu, device in ((True, "cpu"), (False, "xla")):
        options = {"max_steps": 2, "logging_steps": 1, "per_device_train_batch_size": 2, "bf16": False, "optim": "sgd"}
        config = trl.SFTConfig(tmp_path / device, use_cpu=use_cpu, disable_tqdm=False, **options)
        trainer = trl.SFTTrainer(copy.deepcopy(start), config, train_dataset=data, processing_class=tokenizer())
        loss = trainer.train().training_loss
        printed = capsys.readouterr()
        assert trainer.model.device.type == device
        assert printed.out.count("'loss'") == 2
        assert "2/2" in printed.err
        runs.append((loss, {path.name for path in (tmp_path / device).glob("checkpoint-2/*")}))
    assert runs[1] == (pytest.approx(runs[0][0], rel=1e-4), runs[0][1])


def test_an_automatic_device_map_finds_the_device_once_a_platform_is_chosen(tmp_path, monkeypatch):
    saved, tokens = model_of("LlamaForCausalLM"), torch.tensor([[2, 3, 4]])
    saved.save_pretrained(tmp_path)
    monkeypatch.delenv("PJRT_DEVICE", raising=False)
    assert type(saved).from_pretrained(tmp_path, device_map="auto").device.type == "cpu"
    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    loaded = type(saved).from_pretrained(tmp_path, device_map="auto")
    assert_close(loaded(tokens.to("xla")).logits.cpu(), saved(tokens).logits)


def test_sentence_transformers_encodes(tmp_path):
    from sentence_transformers import SentenceTransformer

    model_of("BertModel").save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    ours, expected = (
        SentenceTransformer(str(tmp_path), device=each).encode(["a b", "c d a"]) for each in ("xla", "cpu")
    )
    assert_close(ours, expected)


@pytest.mark.selects_by_mask
def test_torch_geometric_trains():
    from torch_geometric import nn

    layers = [nn.GATConv(4, 8), nn.SAGEConv(8, 8), nn.GCNConv(8, 2)]
    start = nn.Sequential("x, edges", [(layer, "x, edges -> x") for layer in layers])
    x, edges = torch.randn(10, 4), torch.randint(10, (2, 30))
    gradients = []
    for device in ("cpu", "xla"):
        model = copy.deepcopy(start).to(device)
        model(x.to(device), edges.to(device)).square().sum().backward()
        gradients.append([parameter.grad.cpu() for parameter in model.parameters()])
    assert_close(*gradients, rtol=1e-4, atol=1e-5)
