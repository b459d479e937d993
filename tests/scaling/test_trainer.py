"""transformers' `Trainer` on two processes, also with FSDP2, and with FSDPv2 on four devices, against the CPU."""

import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.scaling.jobs import python, torchrun

pytestmark = [pytest.mark.slow, pytest.mark.cpu_platform("collectives between processes")]


def train(folder, batch_size, way, resume=None):
    from tests.libraries.tiny_models import VOCABULARY, llama

    torch.manual_seed(0)
    model = llama()
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(2, VOCABULARY, (32, 7))]
    options = {"max_steps": 4, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 4, "save_steps": 2}
    options |= {"per_device_train_batch_size": batch_size, "per_device_eval_batch_size": batch_size}
    if way == "fsdp2":
        options |= {"fsdp": True, "fsdp_config": {"version": 2}}
    if way == "fsdp":
        options |= {"fsdp": True, "fsdp_config": {"xla": True, "xla_fsdp_v2": True, "xla_fsdp_grad_ckpt": True}}
    args = transformers.TrainingArguments(folder, learning_rate=1e-3, adam_epsilon=1e-5, disable_tqdm=True, **options)
    trainer = transformers.Trainer(model, args, train_dataset=rows, eval_dataset=rows[:8])
    trainer.train(resume_from_checkpoint=resume)
    assert way != "fsdp2" or type(model.lm_head.weight).__name__ == "DTensor"
    if way == "fsdp":
        from tests.scaling.sharded import spec

        state = trainer.optimizer.state[model.lm_head.weight]["exp_avg"]
        assert spec(state) == spec(model.lm_head.weight) == "{devices=[1,4]0,1,2,3}"


def outcome(folder):
    history = transformers.TrainerState.load_from_json(folder / "checkpoint-4" / "trainer_state.json").log_history
    figures = {key: [entry[key] for entry in history if key in entry] for key in ("loss", "grad_norm", "eval_loss")}
    return figures | transformers.AutoModelForCausalLM.from_pretrained(folder / "checkpoint-4").state_dict()


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    python(__file__, folder := tmp_path_factory.mktemp("cpu"), "cpu", USE_TORCH_XLA="0")
    return outcome(folder)


@pytest.mark.parametrize(
    ("way", "launcher", "devices"), [("replicas", torchrun, 1), ("fsdp2", torchrun, 1), ("fsdp", python, 4)]
)
def test_trainer_trains_evaluates_saves_and_resumes(way, launcher, devices, expected, tmp_path):
    launcher(__file__, tmp_path, way, PJRT_DEVICE="CPU", CPU_NUM_DEVICES=str(devices))
    for run in (tmp_path, tmp_path / "resumed"):
        assert_close(outcome(run), expected, rtol=1e-4, atol=2e-5)


if __name__ == "__main__":
    folder, way = Path(sys.argv[1]), sys.argv[2]
    settings = {"batch_size": 8 if way in ("cpu", "fsdp") else 4, "way": way}
    train(folder, **settings)
    if way != "cpu":
        train(folder / "resumed", **settings, resume=str(folder / "checkpoint-2"))
