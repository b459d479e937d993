"""Saves and checkpoints: whatever fails, the last one stays whole, and nothing else is deleted."""

import contextlib
import errno
import io
import itertools
import json
import os
import pickle
import shutil
import signal
import stat
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
from tests.helpers import assert_matches, run_python, times
from torch_xla.experimental.distributed_checkpoint import CheckpointManager
from torch_xla.utils import serialization

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

WRITERS = {"serialization": (serialization.save, serialization.load), "xm": (xm.save, torch.load)}
each_writer = pytest.mark.parametrize(("save", "load"), WRITERS.values(), ids=WRITERS)


def state(value):
    return {"w": torch.full((2,), float(value)).to("xla"), "b": torch.full((3,), value).to("xla")}


def value_of(loaded):
    (value,) = {*loaded["w"].tolist(), *loaded["b"].tolist()}
    return value


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@contextlib.contextmanager
def before_each_change(action):
    """Call `action` before each call that makes a change to the disk durable or visible."""
    busy = threading.Lock()

    def wrap(original):
        def wrapper(*args, **kwargs):
            if busy.acquire(blocking=False):
                try:
                    action()
                finally:
                    busy.release()
            return original(*args, **kwargs)

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        for name in ("fsync", "mkdir", "rename", "replace", "rmdir", "unlink"):
            patch.setattr(os, name, wrap(getattr(os, name)))
        yield


def as_if_killed(folder, action):
    """Run `action`, and return a copy of the folder for each point at which it could have been killed."""
    copies = []
    with before_each_change(lambda: copies.append(shutil.copytree(folder, f"{folder}-{len(copies)}"))):
        action()
    return [*map(Path, copies), folder]


def test_save_writes_cpu_tensors_from_one_program():
    met.clear_all()
    x, file = torch.ones(2).to("xla"), io.BytesIO()
    xm.save({"a": x + 1, "b": [x + 2], "step": 3}, file)
    assert times("ExecuteTime") == 1
    file.seek(0)
    assert_close(torch.load(file), {"a": torch.full((2,), 2.0), "b": [torch.full((2,), 3.0)], "step": 3})


@each_writer
def test_what_is_saved_from_the_devices_memory_is_each_tensors_own_value(tmp_path, save, load, tier):
    weight = torch.randn(300, 200)
    saved = {"weight": weight.to("xla") * 2}
    saved |= {"clone": saved["weight"].clone(), "turned": saved["weight"].T + 0, "rows": (saved["weight"] + 0)[5:9]}
    save(saved, tmp_path / "state")
    loaded = load(tmp_path / "state")
    assert_close(loaded, {"weight": weight * 2, "clone": weight * 2, "turned": weight.T * 2, "rows": weight[5:9] * 2})
    assert loaded["weight"].data_ptr() != loaded["clone"].data_ptr()
    assert loaded["turned"].stride() == saved["turned"].stride()
    assert loaded["rows"].untyped_storage().nbytes() == loaded["rows"].nbytes


def test_a_tensor_that_is_updated_during_a_save_is_saved_as_it_was(tier):
    saved = [torch.ones(300, 200).to("xla") + 1]

    class Updating(io.BytesIO):
        def write(self, data):
            saved[0].add_(1)
            torch_xla.sync(wait=True)
            return super().write(data)

    file = Updating()
    xm.save(saved, file)
    assert saved[0].min().item() > 2
    assert torch.load(io.BytesIO(file.getvalue()))[0].eq(2).all()


@pytest.mark.cpu_platform("its memory is the host's")
@each_writer
def test_a_save_copies_no_tensor(tmp_path, save, load):
    saved = {"weight": torch.ones(1 << 20).to("xla") + 1}
    torch_xla.sync(wait=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        save(saved, tmp_path / "state")
    assert max(event.cpu_memory_usage for event in profile.events()) < 1 << 20
    assert load(tmp_path / "state")["weight"].eq(2).all()


def test_xm_save_waits_for_the_disk_before_it_replaces_a_file(tmp_path, monkeypatch):
    xm.save(state(1), tmp_path / "state")
    values_when_synced = []
    monkeypatch.setattr(os, "fsync", lambda _: values_when_synced.append(value_of(torch.load(tmp_path / "state"))))
    xm.save(state(2), tmp_path / "state")
    assert values_when_synced == [1, 2]


def test_serialization_keeps_values_and_sharing(tmp_path):
    path, shared = tmp_path / "model.pt", torch.arange(4).to("xla") * 2
    serialization.save([torch.ones(1) for _ in range(3)], path)
    serialization.save({"a": shared, "b": (shared, torch.ones(2).bfloat16()), "step": 7}, path)
    data = serialization.load(path)
    assert data["a"] is data["b"][0]
    assert_close(data, {"a": torch.arange(4) * 2, "b": (data["a"], torch.ones(2).bfloat16()), "step": 7})
    assert len(list(tmp_path.glob("model.pt.tensors/*"))) == 2


@pytest.mark.parametrize(
    ("content", "error", "message"),
    [
        ({"weight": 1}, ValueError, "was not written by"),
        ({"torch_xla.serialization": 3, "data": 1}, ValueError, "format version 3"),
        ({"torch_xla.serialization": 2, "name": "../other", "data": 1}, ValueError, "the name of a save"),
        ({"torch_xla.serialization": 1, "data": print}, pickle.UnpicklingError, "Weights only"),
    ],
)
def test_serialization_refuses_other_files(tmp_path, content, error, message):
    torch.save(content, tmp_path / "file")
    with pytest.raises(error, match=message):
        serialization.load(tmp_path / "file")


def test_version_1_of_serialization_loads_and_is_replaced(tmp_path):
    path, folder = tmp_path / "state", tmp_path / "state.tensors"
    folder.mkdir()
    for number, size in enumerate((2, 3)):
        torch.save(torch.ones(size), folder / f"tensor_{number}.pt")
    (folder / "tensor_notes.pt").write_text("the user's")
    torch.save({"torch_xla.serialization": 1, "data": {"w": torch.tensor(0), "b": torch.tensor(1)}}, path)
    assert value_of(serialization.load(path)) == 1
    serialization.save({}, path)
    assert (serialization.load(path), names(folder)) == ({}, ["tensor_notes.pt"])


@each_writer
@pytest.mark.parametrize("device", ["xla", "cpu"])
def test_tied_weights_are_stored_once(tmp_path, save, load, device):
    model = torch.nn.Sequential(torch.nn.Linear(100, 100, bias=False), torch.nn.Linear(100, 100, bias=False))
    model[1].weight = model[0].weight
    save(model.to(device).state_dict(), tmp_path / "state")
    assert sum(len(content or b"") for content in contents(tmp_path).values()) < 50_000
    loaded = load(tmp_path / "state")
    assert_close(loaded, model.state_dict(), check_device=False)
    assert loaded["0.weight"].data_ptr() == loaded["1.weight"].data_ptr()


@each_writer
@pytest.mark.parametrize(
    "views",
    [
        lambda x: [x[1:], x[2], x.t()[1::2], x[1, 1].expand(2, 2), x[:0]],
        lambda x: [x.conj(), x, x[1].conj()],
        lambda x: [x.conj().imag, x.real[1:], x.imag],
    ],
    ids=["strided", "conjugate", "negative"],
)
def test_views_load_as_views_of_one_storage(tmp_path, save, load, views):
    base = torch.randn(3, 4, dtype=torch.complex64)
    torch.save(views(base), tmp_path / "eager")
    save(views(base.to("xla")), tmp_path / "ours")
    expected, actual = torch.load(tmp_path / "eager"), load(tmp_path / "ours")
    assert_close(actual, expected)
    for tensors in (expected, actual):
        tensors[0].mul_(2)
    assert_close(actual, expected)


@each_writer
def test_aliases_of_other_dtypes_and_sparse_tensors_keep_their_values(tmp_path, save, load):
    x = torch.randn(4)
    on_device = x.to("xla").requires_grad_()
    save([on_device, on_device.detach(), on_device.detach().view(torch.int32), x.to_sparse()], tmp_path / "state")
    loaded = load(tmp_path / "state")
    assert_close(loaded, [x, x, x.view(torch.int32), x.to_sparse()])
    assert [each.requires_grad for each in loaded] == [True, False, False, False]


@each_writer
@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (lambda: lambda: None, (pickle.PicklingError, AttributeError)),
        (lambda: torch.ones(2).to("xla")[torch.tensor([5]).to("xla")], IndexError),
    ],
    ids=["pickle", "graph"],
)
def test_a_save_of_bad_data_changes_nothing(tmp_path, save, load, bad, error):
    save(state(1), tmp_path / "state")
    before = contents(tmp_path)
    with pytest.raises(error):
        save(state(2) | {"bad": bad()}, tmp_path / "state")
    assert contents(tmp_path) == before
    assert value_of(load(tmp_path / "state")) == 1


@each_writer
def test_a_full_disk_changes_nothing(tmp_path, monkeypatch, save, load):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(state(1), tmp_path / "state")
    before = contents(tmp_path)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        save(state(2), tmp_path / "state")
    assert contents(tmp_path) == before


@each_writer
def test_a_save_that_stops_anywhere_leaves_the_old_or_the_new_and_the_next_clears_up(tmp_path, save, load):
    (root := tmp_path / "run").mkdir()
    save(state(1), root / "state")
    files, values = len(contents(root)), []
    for folder in as_if_killed(root, lambda: save(state(2), root / "state")):
        values.append(value_of(load(folder / "state")))
        save(state(3), folder / "state")
        assert (value_of(load(folder / "state")), len(contents(folder))) == (3, files)
    assert [value for value, _ in itertools.groupby(values)] == [1, 2]


@each_writer
def test_a_save_within_another_to_the_same_path_leaves_one_whole(tmp_path, save, load):
    for point in itertools.count():
        calls = itertools.count()

        def other_writer(point=point, calls=calls):
            if next(calls) == point:
                save(state(2), tmp_path / "state")

        with before_each_change(other_writer):
            save(state(1), tmp_path / "state")
        assert value_of(load(tmp_path / "state")) in (1, 2)
        if next(calls) <= point:
            break


@pytest.mark.slow
def test_a_killed_process_leaves_the_last_save_whole(tmp_path):
    serialization.save(state(1), tmp_path / "state")
    source = """
        import os, signal, sys, torch
        from torch_xla.utils import serialization
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        serialization.save({"w": torch.zeros(2), "b": torch.zeros(3)}, sys.argv[1])
    """
    assert run_python(source, tmp_path / "state", check=False).returncode == -signal.SIGKILL
    assert value_of(serialization.load(tmp_path / "state")) == 1
    serialization.save(state(2), tmp_path / "state")
    assert len(contents(tmp_path)) == 4


def test_xm_save_writes_through_links_and_to_pipes_and_keeps_the_mode(tmp_path):
    (tmp_path / "file").touch(mode=0o600)
    (tmp_path / "link").symlink_to("file")
    xm.save(state(1), str(tmp_path / "link"))
    assert value_of(torch.load(tmp_path / "file")) == 1
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == 0o600
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        xm.save(state(2), tmp_path / "pipe")
        assert value_of(torch.load(io.BytesIO(pipe.read()))) == 2


def test_serialization_leaves_the_save_that_a_link_pointed_to(tmp_path):
    serialization.save(state(1), tmp_path / "best")
    (tmp_path / "latest").symlink_to("best")
    serialization.save(state(2), tmp_path / "latest")
    assert [value_of(serialization.load(tmp_path / name)) for name in ("best", "latest")] == [1, 2]


def restored(manager, step):
    manager.restore(step, loaded := state(0))
    return value_of(loaded)


def write_as_pytorch_xla(folder, flat_state):
    """Its planner flattens the keys itself. Unpickling this marker would raise."""
    dcp.save(flat_state, checkpoint_id=folder, planner=dcp.DefaultSavePlanner(flatten_state_dict=False), no_dist=True)
    (folder / ".manager_metadata").write_bytes(b"cno_such_module\nno_such_class\n.")


def test_pytorch_xlas_checkpoints_are_restored_replaced_and_pruned_like_our_own(tmp_path):
    for step in (10, 20):
        write_as_pytorch_xla(tmp_path / str(step), state(step))
    manager = CheckpointManager(tmp_path, 10, max_to_keep=2, num_of_threads=2)
    assert [restored(manager, step) for step in manager.all_steps()] == [10, 20]
    manager.save(20, state(21))
    assert [restored(manager, step) for step in manager.all_steps()] == [10, 21]
    manager.save(30, state(30))
    assert names(tmp_path) == ["20", "30"]


def test_pytorch_xlas_keys_are_understood(tmp_path):
    """Containers without tensors are single entries there, and FSDPv2 adds its attribute to each key."""
    stored = {"model._orig_module.0._orig_module.w": torch.ones(2), "optim.state.0.step": torch.tensor(4.0)}
    write_as_pytorch_xla(tmp_path / "1", stored | {"optim.param_groups": [{"lr": 0.5}], "progress": {"epoch": 3}})

    def tree(w, step, lr, epoch):
        optim = {"state": {0: {"step": torch.tensor(step).to("xla")}}, "param_groups": [{"lr": lr}]}
        return {"model": {"0.w": torch.full((2,), w).to("xla")}, "optim": optim, "progress": {"epoch": epoch}}

    CheckpointManager(tmp_path, 1).restore(1, loaded := tree(0.0, 0.0, 0.1, 0))
    assert_close(loaded, tree(1.0, 4.0, 0.5, 3))


def plain_checkpoint(path):
    dcp.save({"w": torch.ones(2)}, checkpoint_id=path, no_dist=True)


def notes(path):
    path.mkdir()
    (path / "notes.txt").write_text("the user's")


def later_version(path):
    plain_checkpoint(path)
    (path / "manager.json").write_text(json.dumps({"version": 99}))


def anothers_manifest(path):
    notes(path)
    (path / "manager.json").write_text(json.dumps({"name": "another tool"}))


def link_to_a_checkpoint(path):
    write_as_pytorch_xla(path.with_name(f"kept {path.name}"), {"w": torch.ones(2)})
    path.symlink_to(f"kept {path.name}")


each_stranger = pytest.mark.parametrize(
    "make", [plain_checkpoint, notes, later_version, anothers_manifest, link_to_a_checkpoint, Path.touch]
)


@each_stranger
@pytest.mark.parametrize("method", ["save", "save_async"])
def test_the_manager_refuses_to_save_over_what_it_does_not_know(tmp_path, make, method):
    make(tmp_path / "10")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="cannot save step 10"):
        getattr(CheckpointManager(tmp_path, 10), method)(10, state(1))
    assert contents(tmp_path) == before


@each_stranger
def test_pruning_and_clearing_up_leave_what_the_manager_does_not_know(tmp_path, make):
    for name in ("1", "02", "5.partial", "6.partial", "7_final.partial"):
        make(tmp_path / name)
    before, manager = contents(tmp_path), CheckpointManager(tmp_path, 1, max_to_keep=1, max_pending_async=3)
    for step in (2, 5, 6, 6):
        manager.save_async(step, state(step))
    assert restored(manager, 6) == 6
    assert {path: content for path, content in contents(tmp_path).items() if path.parts[0] != "6"} == before


@pytest.mark.slow
def test_a_failed_save_that_is_never_joined_warns_at_exit(tmp_path):
    source = """
        import sys, torch
        from torch_xla.experimental.distributed_checkpoint import CheckpointManager
        manager = CheckpointManager(sys.argv[1], 1)
        manager.save_async(1, {"cannot be pickled": lambda: None})
    """
    assert f"could not write a checkpoint to {tmp_path}" in run_python(source, tmp_path).stderr


def test_a_folder_that_appears_during_a_save_is_not_overwritten(tmp_path):
    def intrude():
        if names(tmp_path) == ["1.partial"]:
            notes(tmp_path / "1")

    with before_each_change(intrude), pytest.raises(FileExistsError, match="cannot save step 1"):
        CheckpointManager(tmp_path, 1).save(1, state(1))
    assert names(tmp_path / "1") == ["notes.txt"]


@pytest.mark.parametrize("step", [1, 2], ids=["replace", "prune"])
def test_a_manager_that_stops_anywhere_leaves_a_checkpoint_and_the_next_clears_up(tmp_path, step):
    manager, values = CheckpointManager(root := tmp_path / "run", 1, max_to_keep=1), []
    manager.save(1, state(1))
    for folder in as_if_killed(root, lambda: manager.save(step, state(2))):
        resumed = CheckpointManager(folder, 1, max_to_keep=2)
        values.append([restored(resumed, each) for each in resumed.all_steps()][-1])
        latest = resumed.all_steps()[-1]
        resumed.save(3, state(3))
        assert (names(folder), restored(resumed, latest)) == ([str(latest), "3"], values[-1])
    assert [value for value, _ in itertools.groupby(values)] == [1, 2]


def test_incomplete_saves_of_the_first_release_are_cleared_up(tmp_path):
    """It wrote the manifest last, and deleted files in any order."""
    left = {"1.partial": [], "2.partial": ["__0_0.distcp", ".metadata.tmp"], "3.old.partial": [".metadata"]}
    for name, files in left.items():
        (tmp_path / name).mkdir()
        for file in files:
            (tmp_path / name / file).write_bytes(b"cut short")
    manager = CheckpointManager(tmp_path, 1)
    assert manager.all_steps() == []
    manager.save(2, state(2))
    assert names(tmp_path) == ["2"]


def test_two_managers_of_one_folder_leave_each_others_saves(tmp_path):
    managers = [CheckpointManager(tmp_path, 1, max_pending_async=4) for _ in range(2)]
    for step in range(8):
        managers[step % 2].save_async(step, state(step))
    for manager in managers:
        manager.join()
    assert [restored(managers[0], step) for step in range(8)] == list(range(8))


def test_a_checkpoint_that_lacks_a_shard_is_refused(tmp_path):
    manager = CheckpointManager(tmp_path, 1)
    manager.save(1, state(1))
    metadata = dcp.FileSystemReader(tmp_path / "1").read_metadata()
    metadata.state_dict_metadata["w"].chunks.clear()
    (tmp_path / "1" / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(dcp.CheckpointException, match="expected 2 elements of w in the checkpoint, but got 0"):
        manager.restore(1, state(0))


def test_a_thread_count_in_the_place_of_the_process_group_is_refused(tmp_path):
    with pytest.raises(TypeError, match="pass num_of_threads by name"):
        CheckpointManager(tmp_path, 1, 0, 1, 4)


# Cases from public bug reports against PyTorch on XLA. Each docstring links its report.


def test_load_maps_checkpoint_onto_device(tmp_path):
    """https://github.com/pytorch/xla/issues/5774"""
    state = {"weight": torch.randn(2, 3), "step": torch.tensor(4)}
    torch.save(state, tmp_path / "state.pt")

    loaded = torch.load(tmp_path / "state.pt", map_location="xla")
    assert list(loaded) == list(state)
    assert_matches(loaded.values(), state.values())


def test_saved_device_state_loads_without_backend(tmp_path):
    """https://github.com/pytorch/xla/issues/2858"""
    model = nn.Linear(3, 2)
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    torch.save(expected, tmp_path / "expected.pt")
    torch.save(model.to("xla").state_dict(), tmp_path / "device.pt")

    run_python(
        """
        import sys

        sys.modules["torch_xla"] = None  # Importing it now raises ImportError.
        import torch

        loaded = torch.load(sys.argv[1], map_location="cpu")
        torch.testing.assert_close(loaded, torch.load(sys.argv[2]), rtol=0, atol=0)
        """,
        tmp_path / "device.pt",
        tmp_path / "expected.pt",
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",
    )
