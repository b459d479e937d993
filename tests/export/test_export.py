"""Export to StableHLO, and the saved format."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
from tests.helpers import composite_names, on_a_plugin, run_python
from torch_xla import stablehlo
from torch_xla._src.export import files
from torch_xla.experimental.mark_pattern_utils import StableHLOCompositeBuilder
from torch_xla.experimental.stablehlo_custom_call import stablehlo_custom_call
from torch_xla.stablehlo import StableHLOExportOptions, StableHLOGraphModule


@torch_xla.composite("acme.gate")
def gate(x, power=2):
    builder = StableHLOCompositeBuilder("acme.inner", {"note": 'say "hi"'})
    return builder.mark_outputs(F.gelu(builder.mark_inputs(x))) * x.sigmoid() ** power


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)
        self.table = torch.arange(3.0)

    def forward(self, x):
        return self.last(gate(self.norm(self.first(x)))) + self.table.to(x.device) + torch.ones(3, device=x.device)


def export(model, *args, **options):
    return stablehlo.exported_program_to_stablehlo(torch.export.export(model, args), StableHLOExportOptions(**options))


@pytest.fixture
def saved(tmp_path):
    model, x = Model().eval(), torch.randn(5, 4)
    torch_xla.save_torch_model_as_stablehlo(model, (x,), tmp_path)
    return tmp_path, x, model(x).detach()


def test_an_export_keeps_or_inlines_its_composites():
    model, x = torch_xla.mark_composites(Model().eval(), {nn.Linear: "acme.linear"}), torch.randn(5, 4)
    kept, inlined = export(model, x), export(model, x, inline_composites=True)
    names = set(composite_names(kept.get_stablehlo_text()))
    assert names == {"acme.gate", "acme.inner", "acme.linear", "composite.gelu", "composite.batch_norm"}
    assert not composite_names(inlined.get_stablehlo_text())
    assert "custom_call" not in kept.get_stablehlo_text()
    assert b"StableHLO_v" in kept.get_stablehlo_bytecode()[:32]
    other = torch.randn(5, 4)
    for module in (kept, inlined):
        torch.testing.assert_close(module(other), model(other))


@pytest.mark.parametrize("functional", [False, True])
def test_buffers_that_the_model_writes_are_state(functional):
    model, x = Model(), torch.randn(5, 4)
    exported = torch.export.export(model, (x,))
    module = stablehlo.exported_program_to_stablehlo(exported.run_decompositions() if functional else exported)
    for _ in range(2):
        torch.testing.assert_close(module(x), model(x))
    torch.testing.assert_close(module.state_dict()["norm.running_var"], model.norm.running_var)


def test_each_call_draws_anew():
    module = export(nn.Dropout(0.5), torch.ones(100))
    assert not torch.equal(module(torch.ones(100)), module(torch.ones(100)))


def test_wrong_arguments_are_errors(saved):
    module = StableHLOGraphModule.load(saved[0])
    with pytest.raises(ValueError, match=r"argument 0 to be torch.float32 \[5, 4\], but got torch.int32"):
        module(torch.zeros(5, 4, dtype=torch.int32))
    with pytest.raises(TypeError, match="expected 1 tensors, but got 0"):
        module()


@pytest.mark.filterwarnings("ignore:aten..linalg_eig")
def test_an_op_that_only_falls_back_is_an_error_that_names_it():
    class Eig(nn.Module):
        def forward(self, x):
            return torch.linalg.eig(x)[0]

    with pytest.raises(RuntimeError if on_a_plugin() else NotImplementedError, match="linalg_eig"):
        export(Eig(), torch.randn(3, 3))


def test_saved_weights_keep_their_dtypes_or_can_be_left_out(tmp_path):
    model, x = nn.Linear(4, 2).bfloat16(), torch.randn(3, 4).bfloat16()
    module = export(model, x)
    module.save(tmp_path)
    torch.testing.assert_close(StableHLOGraphModule.load(tmp_path).state_dict(), dict(model.state_dict()))
    module.save(tmp_path, StableHLOExportOptions(save_weights=False))
    assert not list(tmp_path.glob("data/*"))
    bare = StableHLOGraphModule.load(tmp_path)
    with pytest.raises(ValueError, match="no value for weight"):
        bare(x)
    bare.load_state_dict(model.state_dict())
    assert torch.equal(bare(x), module(x))


def test_damaged_and_foreign_files_are_clear_errors(saved, tmp_path_factory):
    root, manifest = saved[0], json.loads((saved[0] / files.MANIFEST).read_text())

    def refused(name, content, match):
        damaged = shutil.copytree(root, tmp_path_factory.mktemp("damaged") / "export")
        (damaged / name).write_bytes(content)
        with pytest.raises(ValueError, match=match):
            StableHLOGraphModule.load(damaged)

    for name in (manifest["module"], manifest["inputs"][0]["file"]):
        refused(name, (root / name).read_bytes()[:-3], "truncated")
    for content in ((root / files.MANIFEST).read_bytes()[:50], b"[]", b"{}", b"\x80\x04pickle"):
        refused(files.MANIFEST, content, "does not hold a whole StableHLO export")
    refused(files.MANIFEST, json.dumps(manifest | {"version": 2}).encode(), "version 2")
    refused(files.MANIFEST, json.dumps(manifest | {"module": "../other"}).encode(), "not part of an export")


def swap(entries, key, first, second):
    entries[first][key], entries[second][key] = entries[second][key], entries[first][key]


class Twins(nn.Module):
    """Its inputs are `a`, `b`, `count`, two arguments and a random key; its outputs two results, and `count`."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.randn(2)), nn.Parameter(torch.randn(2))
        self.register_buffer("count", torch.zeros((), dtype=torch.int32))

    def forward(self, x, y):
        self.count += 1
        return F.dropout(x) * self.a, y - self.b


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    root = tmp_path_factory.mktemp("twins")
    export(Twins(), torch.ones(2), torch.ones(2)).save(root)
    return root


def edited(root, copy, edit, checksum):
    manifest = json.loads((root / files.MANIFEST).read_text())
    edit(manifest["inputs"], manifest["outputs"])
    if not checksum:  # As the first release wrote it.
        del manifest["checksum"]
    shutil.copytree(root, copy, dirs_exist_ok=True)
    (copy / files.MANIFEST).write_text(json.dumps(manifest))
    return copy


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda _, out: out[0].update(shape=[2, 10**9]), r"output 0 is tensor<2xf32>, .* as tensor<2x1000000000xf32>"),
        (lambda _, out: out[0].update(dtype="int32"), r"output 0 is tensor<2xf32>, .* as tensor<2xi32>"),
        (lambda _, out: out[0].update(dtype="qint8"), "output 0 is tensor<2xf32>"),
        (lambda _, out: out[0].update(shape=[2.5]), "unknown entry"),
        (lambda _, out: out.pop(), "has 3 outputs, but the manifest lists 2"),
        (lambda _, out: out.append(out[0]), "has 3 outputs, but the manifest lists 4"),
        (lambda _, out: swap(out, "name", 0, 1), "expected the output result 0, but got result 1"),
        (lambda _, out: out[2].update(name="a"), "the output a to be a result, or to update an input like it"),
        (lambda _, out: out[2].update(kind="constant"), "the output count to be a result"),
        (lambda inp, _: inp.pop(0), "inputs, but the manifest lists"),
        (lambda inp, _: inp[3].update(shape=[1]), r"input 3 is tensor<2xf32>, .* argument 0 as tensor<1xf32>"),
        (lambda inp, _: inp[0].update(dtype="int32"), "input 0 is tensor<2xf32>"),
        (lambda inp, _: inp[1].update(name="a"), "got a twice"),
        (lambda inp, _: inp[0].update(kind="result", name="result 0"), "cannot be of the kind result"),
        (lambda inp, _: swap(inp, "name", 3, 4), "expected the input argument 0, but got argument 1"),
        (lambda inp, _: swap(inp, "file", 0, 2), r"a to be torch.float32 \[2\], but got torch.int32 \[\]"),
        (lambda inp, _: inp[3].update(file=inp[0]["file"]), "expected no stored value for argument 0"),
    ],
)
def test_a_manifest_that_disagrees_with_its_module_is_refused(twins, tmp_path, edit, message):
    with pytest.raises(ValueError, match=message):
        StableHLOGraphModule.load(edited(twins, tmp_path, edit, checksum=False))


@pytest.mark.parametrize("key", ["file", "name"])
def test_an_edit_that_keeps_all_types_is_refused(twins, tmp_path, key):
    with pytest.raises(ValueError, match="has been changed since it was saved"):
        StableHLOGraphModule.load(edited(twins, tmp_path, lambda inputs, _: swap(inputs, key, 0, 1), checksum=True))


@pytest.mark.parametrize(("folder", "suffix"), [("functions", "bytecode"), ("data", "npy")])
@pytest.mark.parametrize("length", [0, 40, -3])
def test_a_cut_file_under_its_own_digest_is_refused(twins, tmp_path, folder, suffix, length):
    root = edited(twins, tmp_path, lambda *_: None, checksum=False)
    manifest = json.loads((root / files.MANIFEST).read_text())
    entry, key = (manifest, "module") if folder == "functions" else (manifest["inputs"][0], "file")
    entry[key] = files._store(root, folder, suffix, (root / entry[key]).read_bytes()[:length])
    (root / files.MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="does not hold a whole StableHLO export"):
        StableHLOGraphModule.load(root)


def test_state_of_the_wrong_type_is_not_saved_over_an_export(saved):
    root, x, expected = saved
    module = StableHLOGraphModule.load(root)
    module.load_state_dict({"last.bias": torch.ones(3, dtype=torch.int32)})
    with pytest.raises(ValueError, match=r"last.bias to be torch.float32 \[3\], but got torch.int32"):
        module.save(root)
    torch.testing.assert_close(StableHLOGraphModule.load(root)(x), expected)


def test_every_dtype_scalars_and_empty_tensors_survive_a_save(tmp_path):
    names = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 half bfloat16 float double cfloat cdouble"
    dtypes = [getattr(torch, name) for name in [*names.split(), "float8_e4m3fn", "float8_e5m2"]]
    tensors = [*(torch.ones(2, 1).to(dtype) for dtype in dtypes), torch.tensor(3.0), torch.ones(0, 2)]

    class Buffers(nn.Module):
        def forward(self, unused):
            return [buffer.clone() for buffer in self.buffers()]

    model = Buffers()
    for index, tensor in enumerate(tensors):
        model.register_buffer(f"buffer{index}", tensor)
    export(model, torch.ones(1)).save(tmp_path)
    torch.testing.assert_close(StableHLOGraphModule.load(tmp_path)(torch.ones(1)), tensors, rtol=0, atol=0)


@pytest.mark.parametrize("writes", [0, 2, 5])
def test_an_interrupted_save_leaves_the_previous_export(saved, monkeypatch, writes):
    root, x, expected = saved
    other, write, budget = export(Model().eval(), x), files._write, iter(range(writes))

    def interrupted(path, content):
        if next(budget, None) is None:
            raise KeyboardInterrupt
        write(path, content)

    monkeypatch.setattr(files, "_write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        other.save(root)
    torch.testing.assert_close(StableHLOGraphModule.load(root)(x), expected)


def test_version_1_of_the_format_still_loads():
    module = StableHLOGraphModule.load(Path(__file__).parents[1] / "data" / "export_v1")
    x = torch.tensor([[1.0, 2.0]])
    torch.testing.assert_close(module(x), F.silu(torch.tensor([[1 * 1 + 2 * 2 + 0.5]])))


def training(device, make_optimizer):
    model = Model().to(device)
    optimizer = make_optimizer(model.parameters())

    def step(x, target):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), target)
        loss.backward()
        optimizer.step()
        return loss

    return step, model, optimizer, (torch.randn(6, 4).to(device), torch.randint(3, (6,)).to(device))


@pytest.mark.parametrize("device", ["cpu", "xla"])
@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda parameters: torch.optim.AdamW(parameters, lr=0.05, eps=1e-3),
        lambda parameters: torch.optim.Adam(parameters, lr=0.05, eps=1e-3, fused=True),
        lambda parameters: torch.optim.SGD(parameters, lr=0.05, momentum=0.9),
    ],
    ids=["adamw", "fused", "sgd"],
)
def test_an_exported_training_step_trains_like_the_original(device, make_optimizer):
    step, model, optimizer, batch = training(device, make_optimizer)
    with pytest.raises(ValueError, match="take one step"):
        stablehlo.export_training_step(step, model, optimizer, batch)
    step(*batch)
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    module = stablehlo.export_training_step(step, model, optimizer, batch)
    torch.testing.assert_close((model.state_dict(), optimizer.state_dict()["state"]), before, rtol=0, atol=0)
    assert "acme.gate_backward" in composite_names(module.get_stablehlo_text())
    for _ in range(3):
        torch.testing.assert_close(module(*batch), step(*batch).detach(), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(module.state_dict()["last.weight"], model.last.weight.cpu(), rtol=1e-4, atol=1e-5)


def test_a_training_step_runs_with_jaxlib_and_no_torch(tmp_path):
    step, model, optimizer, batch = training("cpu", lambda parameters: torch.optim.AdamW(parameters, 0.05, eps=1e-3))
    step(*batch)
    stablehlo.export_training_step(step, model, optimizer, batch).save(tmp_path)
    printed = run_python(
        """
        import json, pathlib, sys, types
        sys.modules["torch"] = sys.modules["jax"] = None
        import numpy as np
        from jaxlib import xla_client as xc

        root = pathlib.Path(sys.argv[1])
        meta = json.loads((root / "functions/forward.meta").read_text())
        client = xc.make_cpu_client()
        device = client.local_devices()[0]
        devices = xc.DeviceList((device,))
        sharding = xc.GSPMDSharding(devices, xc.HloSharding.replicate())
        program = client.compile_and_load((root / meta["module"]).read_bytes(), devices, xc.CompileOptions())
        kind = lambda p: types.SimpleNamespace(shape=tuple(p["shape"]), dtype=np.dtype(p["dtype"]), weak_type=False)
        given = iter(json.loads(sys.argv[2]))
        values = {}
        for port in meta["inputs"]:
            array = np.load(root / port["file"]) if "file" in port else np.array(next(given), port["dtype"])
            values[port["name"]] = xc.batched_device_put(kind(port), sharding, [array], [device], enable_x64=True)
        unchecked = [True] * ("_skip_checks" in xc.array_result_handler.__doc__)  # Before jaxlib 0.11.
        handlers = [xc.array_result_handler(kind(port), sharding, True, *unchecked) for port in meta["outputs"]]
        for _ in range(3):
            operands = [values[port["name"]] for port in meta["inputs"]]
            outputs = program.execute_sharded(operands).consume_with_handlers(handlers)
            values.update({port["name"]: output for port, output in zip(meta["outputs"], outputs)})
            print(np.asarray(memoryview(values["result 0"].block_until_ready())))
        """,
        tmp_path,
        json.dumps([tensor.tolist() for tensor in batch]),
    ).stdout
    assert list(map(float, printed.split())) == pytest.approx([step(*batch).item() for _ in range(3)], rel=1e-4)


def test_a_custom_call_is_emitted_by_name():
    class Calls(nn.Module):
        def forward(self, x):
            return stablehlo_custom_call([x], 'my"target', [[2, 3]], [torch.int32], backend_config="k=1")

    text = export(Calls(), torch.ones(4)).get_stablehlo_text()
    assert r'stablehlo.custom_call @"my\22target"(%arg0) {backend_config = "k=1"' in text.replace(
        "api_version = 0 : i32, ", ""
    )
    assert "-> tensor<2x3xi32>" in text


def attention_with_dropout(y):
    return F.scaled_dot_product_attention(y, y, y, dropout_p=0.5)


def recomputed_dropout(y):
    return torch.utils.checkpoint.checkpoint(F.dropout, y, use_reentrant=False)


@pytest.mark.parametrize("layer", [attention_with_dropout, recomputed_dropout])
def test_an_exported_step_draws_anew_at_each_call_and_its_backward_pass_draws_alike(layer):
    model, x = nn.Linear(8, 8).to("xla"), torch.randn(1, 2, 16, 8).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def step(x):
        optimizer.zero_grad()
        loss = layer(model(x)).square().sum()
        loss.backward()
        optimizer.step()
        return loss, model.weight.grad

    exported = stablehlo.export_training_step(step, model, optimizer, (x,))
    results = []
    for function in (step, exported):
        torch.manual_seed(0)
        results.append([[each.detach().cpu() for each in function(x)] for _ in range(3)])
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-4)
    assert len({loss.item() for loss, _ in results[1]}) == 3


@pytest.mark.parametrize("saved", [False, True])
def test_a_call_raises_for_bad_data_and_leaves_the_state_as_it_was(tmp_path, saved):
    class Counting(nn.Embedding):
        def forward(self, tokens):
            return super().forward(tokens) + self.calls.add_(1)

    model = Counting(4, 2)
    model.register_buffer("calls", torch.zeros(()))
    exported = stablehlo.exported_program_to_stablehlo(torch.export.export(model, (torch.tensor([1]),)))
    if saved:
        exported.save(tmp_path)
        exported = stablehlo.StableHLOGraphModule.load(tmp_path)
    with pytest.raises(IndexError, match="aten::embedding: index 99 is out of bounds"):
        exported(torch.tensor([99]))
    torch.testing.assert_close(exported(torch.tensor([3])), model.weight[3:] + 1)
