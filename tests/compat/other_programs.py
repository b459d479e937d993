"""Calls what the package patches, on the CPU, and prints each outcome. They must not depend on the package."""

import contextlib
import copy
import io
import pickle
import sys
import warnings

import torch


class Image(torch.Tensor):
    pass


def saved_and_loaded(x, **options):
    torch.save(x, file := io.BytesIO(), **options)
    file.seek(0)
    return torch.load(file, weights_only=False)


def with_forked_generator(x):
    with torch.random.fork_rng():
        torch.manual_seed(1)
    return x + torch.initial_seed()


CALLS = {
    "Tensor.type": lambda x: x.type(torch.float64) + 1,
    "Tensor.type, for its name": lambda x: x + len(x.type()),
    "Tensor.is_pinned": lambda x: x + x.is_pinned(),
    "Tensor.__deepcopy__": copy.deepcopy,
    "Tensor.__dlpack__": lambda x: torch.from_dlpack(x, device="cpu"),
    "UntypedStorage.__new__": lambda x: x + torch.UntypedStorage(3).nbytes(),
    "UntypedStorage.resize_": lambda x: x + x.clone().untyped_storage().resize_(16).nbytes(),
    "random.fork_rng": with_forked_generator,
    "random._seed_custom_device": lambda x: x + torch.manual_seed(2).initial_seed(),
    "serialization._legacy_load": lambda x: saved_and_loaded(x, _use_new_zipfile_serialization=False),
    "Tensor._reduce_ex_internal": saved_and_loaded,
    "accelerator.is_available": lambda x: x + torch.accelerator.is_available(),
    "accelerator.current_accelerator": lambda x: x + (torch.accelerator.current_accelerator() is None),
    "accelerator.device_count": lambda x: x + torch.accelerator.device_count(),
    "utils.dlpack.to_dlpack": lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)),
    "_higher_order_ops.associative_scan": lambda x: torch._higher_order_ops.associative_scan(
        lambda a, b: a + b, x, 0, combine_mode="generic"
    ),
    "autograd.graph.save_on_cpu": lambda x: x + (torch.autograd.graph.save_on_cpu(pin_memory=True) is None),
    "_utils._get_available_device_type": lambda x: x + (torch._utils._get_available_device_type() is None),
    "Stream": lambda x: x + len(torch.Stream().device.type),
    "set_flush_denormal": lambda x: x + torch.set_flush_denormal(False),
}


def outcome(function, *arguments):
    torch.manual_seed(0)
    try:
        return function(*arguments)
    except Exception as error:
        return type(error).__name__


def main():
    warnings.simplefilter("ignore")
    if "after a use" in sys.argv:
        torch.ones(1).to("xla")
    for name, call in CALLS.items():
        print(name, outcome(call, torch.ones(2)))
        for kind, mode in ((torch.Tensor, None), (Image, None), (torch.Tensor, "cpu")):
            torch.compiler.reset()
            with torch.device(mode) if mode else contextlib.nullcontext():
                compiled = torch.compile(call, backend="eager", fullgraph=True)
                print(name, kind.__name__, mode, outcome(compiled, torch.ones(2).as_subclass(kind)))
    functions = [name.partition(",")[0] for name in CALLS]
    for name in (
        *functions,
        "Tensor.pin_memory",
        "jit.load",
        "_C._accelerator_getAccelerator",
        "_TorchCompileInductorWrapper",
    ):
        function = eval(f"torch.{name}")
        print(name, "pickled", outcome(lambda f: pickle.loads(pickle.dumps(f)) == f, function))


if __name__ == "__main__":
    main()
