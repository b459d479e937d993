"""torchtitan's debug Llama, unedited. It runs only after `.venv/bin/pip install torchtitan==0.2.2 triton`."""

import importlib.util
import json
import random
import re

import pytest

from tests.scaling.jobs import torchrun

pytestmark = [
    pytest.mark.slow,
    pytest.mark.cpu_platform("collectives between processes"),
    pytest.mark.skipif(importlib.util.find_spec("torchtitan") is None, reason="needs torchtitan"),
]


def write_text_and_tokenizer(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words, chance = [f"w{i}" for i in range(200)], random.Random(0)
    starts = (chance.randrange(150) for _ in range(400))
    (folder / "text").mkdir()
    (folder / "text" / "data.json").write_text(
        "\n".join(json.dumps({"text": " ".join(words[i:][:50])}) for i in starts)
    )
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["<s>", "</s>", *words])}, "</s>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))


@pytest.mark.parametrize(
    "choice", ["--activation_checkpoint.selective_ac_option=op", "--parallelism.tensor_parallel_degree=2"]
)
def test_the_debug_llama_trains(tmp_path, choice):
    write_text_and_tokenizer(tmp_path)
    options = f"""
        --model.name=llama3 --model.flavor=debugmodel --model.hf_assets_path={tmp_path} --job.dump_folder={tmp_path}/out
        --training.dataset=c4_test --training.dataset_path={tmp_path}/text --training.steps=8 --training.seq_len=64
        --training.local_batch_size=4 --lr_scheduler.warmup_steps=2 --metrics.log_freq=1
        --metrics.disable_color_printing --activation_checkpoint.mode=selective --checkpoint.enable
        --debug.seed=0 {choice}
    """
    environment = {"PJRT_DEVICE": "CPU", "XLA_COMPILE_POLICY": "auto", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    output = torchrun("-m", "torchtitan.train", *options.split(), **environment)
    losses = [float(each) for each in re.findall(r"loss: +([\d.]+)", output)]
    assert len(losses) == 16, output
    assert losses[-1] < losses[0] - 1
    assert "FallbackWarning" not in output
