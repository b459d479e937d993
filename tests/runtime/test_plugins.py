"""Other platforms, through a PJRT plugin that also runs on the CPU."""

import importlib.util
import os
import re

import pytest

from tests.helpers import run_python

TRAIN = """
    import torch, torch_xla, torch_xla.runtime as xr
    from torch import nn

    def train(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 3)).to(device)
        torch_xla.mark_composites(model, {nn.LayerNorm: "acme.norm"})
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        x, target, losses = torch.randn(6, 4).to(device), torch.randint(3, (6,)).to(device), []
        for _ in range(3):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), target)
            loss.backward()
            optimizer.step()
            torch_xla.sync()
            losses.append(loss.item())
        return losses, model(x).detach().bfloat16().cpu(), torch.linalg.eigvalsh(x[:4]).cpu()

    torch.testing.assert_close(train("xla"), train("cpu"))
    print(xr.device_type())
"""


def test_a_plugin_named_by_its_path_trains_and_receives_the_composites(plugin, tmp_path):
    flags = f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text"
    assert run_python(TRAIN, PJRT_DEVICE="acme", PJRT_LIBRARY_PATH=str(plugin), XLA_FLAGS=flags).stdout == "ACME\n"
    received = "".join(path.read_text() for path in tmp_path.glob("*before_optimizations.txt"))
    for name in ("composite.gelu", "composite.gelu_backward", "acme.norm", "acme.norm_backward"):
        assert f'composite.name="{name}"' in received
    assert "lazuli_host_call" not in received


@pytest.mark.parametrize("entry", ["[torch_xla.plugins]\nacme = acme_xla:Plugin", "[jax_plugins]\nxla_acme = acme_xla"])
def test_a_plugin_is_found_by_its_entry_point(plugin, tmp_path, entry):
    package, info = tmp_path / "acme_xla", tmp_path / "acme_xla-1.0.dist-info"
    for folder in (package, info):
        folder.mkdir()
    (package / "pjrt_plugin.so").symlink_to(plugin)
    (package / "__init__.py").write_text(
        f"class Plugin:\n    def library_path(self):\n        return {str(plugin)!r}\n"
    )
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme_xla\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(entry)
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    source = "import torch; print((torch.ones(2).to('xla') + 1).tolist())"
    assert run_python(source, PJRT_DEVICE="ACME", PYTHONPATH=path).stdout == "[2.0, 2.0]\n"


def test_a_missing_plugin_gets_the_install_command():
    if importlib.util.find_spec("libtpu") is not None:
        pytest.skip("the plugin is installed")
    result = run_python("import torch; torch.ones(1).to('xla')", check=False, PJRT_DEVICE="TPU", PJRT_LIBRARY_PATH="")
    assert "pip install '.[tpu]'" in result.stderr


def test_launch_calls_a_device_plugins_hooks(plugin, tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        f"""
import torch, torch_xla, torch_xla.runtime as xr
from torch_xla.experimental import plugins

class Acme(plugins.DevicePlugin):
    configured = None
    def library_path(self): return {str(plugin)!r}
    def physical_chip_count(self): return 2
    def host_index(self): return 7
    def requires_xla_coordinator(self): return False
    def configure_single_process(self): self.configured = "alone"
    def configure_multiprocess(self, local_rank, local_world_size): self.configured = local_rank, local_world_size

def main(index):
    assert torch.ones(2).to("xla").sum().item() == 2
    print(f"{{plugins.default().configured}} {{xr.host_index()}} {{xr.local_process_count()}}\\n", end="", flush=True)

plugins.register_plugin("acme", Acme())
if __name__ == "__main__":
    torch_xla.launch(main)
    torch_xla.launch(main, debug_single_process=True)
"""
    )
    source = f"import subprocess, sys; subprocess.run([sys.executable, {str(script)!r}], check=True)"
    lines = run_python(source, PJRT_DEVICE="ACME").stdout.splitlines()
    assert {"(0, 2) 7 2", "(1, 2) 7 2", "alone 7 1"} <= set(lines)


def test_a_plugin_without_64_bit_types_trains_and_receives_none(plugin, tmp_path):
    source = f"""
        import torch, torch_xla, transformers
        from torch_xla.experimental import plugins

        class Narrow(plugins.DevicePlugin):
            def library_path(self): return {str(plugin)!r}
            def has_64_bit_types(self): return False

        plugins.register_plugin("acme", Narrow())

        def train(device, dropout):
            torch.manual_seed(0)
            drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
            config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50, **drops)
            model, tokens = transformers.GPT2LMHeadModel(config).to(device), torch.randint(50, (4, 8)).to(device)
            optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01), []
            for _ in range(4):
                optimizer.zero_grad()
                losses.append(model(tokens, labels=tokens).loss)
                losses[-1].backward()
                optimizer.step()
                torch_xla.sync()
            return torch.stack(losses).cpu()

        torch.testing.assert_close(train("xla", 0.0), train("cpu", 0.0), rtol=1e-4, atol=1e-4)
        losses = train("xla", 0.1)
        assert losses[-1] < losses[0]
        kept = torch.nn.functional.dropout(torch.ones(40000, device="xla"), 0.25).ne(0).float().mean().item()
        assert abs(kept - 0.75) < 0.01
        doubled = torch.tensor([1.5, -2], dtype=torch.float64).to("xla") * torch.tensor([2, -3]).to("xla")
        assert (doubled.dtype, doubled.tolist()) == (torch.float64, [3, 6])
    """
    run_python(source, PJRT_DEVICE="ACME", XLA_FLAGS=f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text")
    received = "".join(path.read_text() for path in tmp_path.glob("*before_optimizations.txt"))
    assert "composite.scaled_dot_product_attention_backward" in received
    assert not re.findall(r"\b[fsu]64\[|\bc128\[|: f64", received)


@pytest.mark.parametrize("needed", [False, True])
def test_a_plugin_may_do_without_the_safeguards(plugin, needed):
    source = f"""
        import torch, torch_xla
        from torch_xla.experimental import plugins

        class Acme(plugins.DevicePlugin):
            def library_path(self): return {str(plugin)!r}
            def needs_safeguards(self): return {needed}

        plugins.register_plugin("acme", Acme())
        x = torch.ones(4).to("xla")
        alone = x * x
        print("barrier" in torch_xla._XLAC.pending_module())
        alone += 1
        print("barrier" in torch_xla._XLAC.pending_module())
    """
    assert run_python(source, PJRT_DEVICE="ACME").stdout.split() == ["False", str(needed)]


def test_without_a_launcher_ranks_and_hosts_come_from_the_client(plugin):
    source = """
        import torch_xla, torch_xla.runtime as xr, torch_xla.core.xla_model as xm
        # No plugin for a CPU finds peers, so these stand for a client on the third of four hosts.
        torch_xla._XLAC.device_processes = lambda: [0, 0, 1, 1, 2, 2, 3, 3]
        torch_xla._XLAC.local_devices = lambda: [4, 5]
        print(xr.process_index(), xr.process_count(), xr.host_index(), xr.local_ordinal(), xm.is_master_ordinal(False))
    """
    assert run_python(source, PJRT_DEVICE="ACME", PJRT_LIBRARY_PATH=str(plugin)).stdout == "2 4 2 0 False\n"


@pytest.mark.parametrize(
    ("platform", "expected"),
    [
        ("TPU", {"TPU_VISIBLE_CHIPS": "2", "TPU_PROCESS_BOUNDS": "2,2,1", "TPU_PROCESS_PORT": "8478"}),
        ("NEURON", {"NEURON_RT_VISIBLE_CORES": "2", "NEURON_PJRT_PROCESSES_NUM_DEVICES": "1,1,1,1"}),
    ],
)
def test_tpu_and_neuron_prepare_each_process(plugin, platform, expected):
    """The stand-in takes the place of their libraries."""
    source = f"""
        import os, torch_xla
        from torch_xla.experimental import plugins
        plugins.default().configure_multiprocess(2, 4)
        assert plugins.default().library_path() == {str(plugin)!r}
        assert {expected}.items() <= os.environ.items()
    """
    run_python(source, PJRT_DEVICE=platform, RANK="2", WORLD_SIZE="4", **{f"{platform}_LIBRARY_PATH": str(plugin)})
