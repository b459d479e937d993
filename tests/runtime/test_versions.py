"""jaxlib, JAX's CUDA plugin and the build must fit together, and each process must get a GPU of its own."""

import runpy
from importlib import metadata
from pathlib import Path

import pytest

from tests.helpers import run_python
from torch_xla._src.runtime import plugins, versions, world

JAXLIB = metadata.version("jaxlib")


def install(folder, **packages):
    """Describe packages as pip does, and return the path of a CUDA plugin that must never be loaded."""
    for name, version in packages.items():
        (info := folder / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    library = folder / "jax_plugins" / "xla_cuda13" / "xla_cuda_plugin.so"
    library.parent.mkdir(parents=True)
    library.write_text("not a library")
    return str(library)


@pytest.mark.parametrize("part", ["jax_cuda13_pjrt", "jax_cuda13_plugin"])
@pytest.mark.parametrize("version", ["0.9.2", "0.99.1"])
def test_a_plugin_of_another_version_gets_the_pip_command(tmp_path, monkeypatch, part, version):
    library = install(tmp_path, **{"jax_cuda13_pjrt": JAXLIB, "jax_cuda13_plugin": JAXLIB, part: version})
    monkeypatch.syspath_prepend(tmp_path)
    both = versions.JAXLIB_VERSION if version == "0.9.2" else version
    with pytest.raises(RuntimeError, match=f"{part} is {version}") as error:
        versions.check(library)
    assert f"pip install 'jaxlib=={both}' 'jax-cuda13-plugin[with-cuda]=={both}'" in str(error.value)


def test_the_first_use_of_the_device_checks_the_pair_and_can_be_tried_again(tmp_path):
    source = """
        import os, pytest, torch
        with pytest.raises(RuntimeError, match="must have one version"):
            torch.ones(1).to("xla")
        os.environ["PJRT_DEVICE"] = "CPU"
        assert torch.ones(1).to("xla").item() == 1
    """
    run_python(source, PJRT_DEVICE="CUDA", PJRT_LIBRARY_PATH=install(tmp_path, jax_cuda13_pjrt="0.9.2"))


def test_a_jaxlib_older_than_the_builds_is_refused(monkeypatch):
    versions.check("")
    monkeypatch.setattr(versions, "JAXLIB_VERSION", "0.99.0")
    with pytest.raises(RuntimeError, match=r"built against jaxlib 0.99.0.*pip install 'jaxlib==0.99.0'"):
        versions.check("")


@pytest.mark.parametrize(("built", "paired"), [("0.10.2", "0.10.2"), ("0.12.0.1", "0.12.0.1"), ("0.12.99", None)])
def test_the_extras_ask_for_the_plugin_at_jaxlibs_version(built, paired):
    extras = runpy.run_path(str(Path(__file__).parents[2] / "build_support" / "for_torch.py"))["paired_extras"]
    build = extras.__globals__
    build["package"], paired = lambda _: build["Package"](built, ""), paired or build["NEWEST_CUDA_PLUGIN"]
    assert extras()["cuda"] == [f"jaxlib=={paired}", f"jax-cuda13-plugin[with-cuda]=={paired}"]
    assert extras()["test"][0].startswith(f"jax-cuda13-pjrt=={paired};")


def test_a_plugins_identity_follows_its_file_and_nvidias_libraries(tmp_path):
    library = install(tmp_path)
    (tmp_path / "jax_cuda13_plugin").mkdir()
    (tmp_path / "jax_cuda13_plugin" / "__init__.py").touch()
    (tmp_path / "jax_cuda13_plugin" / "_versions.py").write_text(
        "import os\ndef __getattr__(name): return lambda: os.environ.get(name)"
    )
    source = f"""
        import os
        from torch_xla._src.runtime.versions import identity_of
        seen = [identity_of({library!r}), identity_of({library!r})]
        for name in ("cudnn_get_version", "cuda_driver_get_version"):
            os.environ[name] = "1"
            seen.append(identity_of({library!r}))
        os.utime({library!r}, (0, 0))
        print(len({{*seen, identity_of({library!r})}}))
    """
    assert run_python(source, PYTHONPATH=str(tmp_path)).stdout == "4\n"


@pytest.mark.parametrize(
    ("variables", "gpus", "spmd", "expected"),
    [
        ({"LOCAL_RANK": "1"}, 4, False, [1]),
        ({"SLURM_LOCALID": "2"}, 4, False, [2]),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "3"}, 4, False, [3]),
        ({"LOCAL_RANK": "1", "SLURM_LOCALID": "0"}, 4, False, [1]),
        ({"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}, 1, False, None),
        ({"LOCAL_RANK": "0"}, 4, True, None),
        ({"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}, 4, True, [1]),
        ({}, 4, False, None),
        ({"LOCAL_RANK": "2"}, 2, False, ValueError),
    ],
)
def test_each_process_of_a_host_gets_its_own_gpu(monkeypatch, variables, gpus, spmd, expected):
    for name, value in {"RANK": "5", "WORLD_SIZE": "8", **variables}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(plugins, "cuda_device_count", lambda: gpus)
    monkeypatch.setattr(world, "is_spmd", lambda: spmd)
    if expected is ValueError:
        with pytest.raises(ValueError, match="the local rank is 2 and 2 are visible"):
            plugins.gpu_options("CUDA")
    else:
        assert plugins.gpu_options("CUDA").get("visible_devices") == expected
