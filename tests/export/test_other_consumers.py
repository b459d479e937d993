"""Exports run in IREE, a StableHLO compiler that is not XLA."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
from torch_xla import stablehlo

pytestmark = pytest.mark.slow


def run_in_iree(exported, *arguments):
    """Return the outputs by name."""
    from iree import compiler, runtime

    flags = ["--iree-llvmcpu-target-cpu=host", "--iree-input-demote-f64-to-f32=false"]
    binary = compiler.compile_str(
        exported.get_stablehlo_bytecode(), target_backends=["llvm-cpu"], input_type="stablehlo", extra_args=flags
    )
    program = exported._program
    values = program.values | {f"argument {index}": each for index, each in enumerate(arguments)}
    main = runtime.load_vm_flatbuffer(binary, driver="local-sync").main
    outputs = main(*(values[port.name].numpy() for port in program.inputs))
    outputs = outputs if isinstance(outputs, tuple) else [outputs]
    return {port.name: torch.tensor(each.to_host()) for port, each in zip(program.outputs, outputs, strict=True)}


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm, self.head = nn.Embedding(20, 16), nn.RMSNorm(16), nn.Linear(16, 20)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True)

    def forward(self, tokens):
        return self.head(self.norm(self.block(self.embedding(tokens))))


def test_a_transformer():
    model, tokens = Transformer(), torch.randint(20, (2, 6))
    exported = stablehlo.exported_program_to_stablehlo(torch.export.export(model, (tokens,)))
    torch.testing.assert_close(run_in_iree(exported, tokens)["result 0"], model(tokens), rtol=1e-4, atol=1e-4)


def test_its_training_step():
    model, tokens = Transformer().to("xla"), torch.randint(20, (2, 6))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)

    def step(tokens):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        return loss

    step(tokens.to("xla"))
    torch_xla.sync()
    outputs = run_in_iree(stablehlo.export_training_step(step, model, optimizer, (tokens,)), tokens)
    expected = {"result 0": step(tokens.to("xla")), **model.state_dict()}
    actual = {name: outputs[name] for name in expected}
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, check_device=False)
