"""Trains a small Llama in one of several ways, and saves its weights: `llama.py WAY FOLDER [RANK_TO_KILL]`.

With a rank to kill, it keeps checkpoints and resumes from them, and that rank dies once, in the middle of a step.
"""

import os
import signal
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.spmd as xs
import torch_xla.distributed.xla_backend
import torch_xla.runtime as xr
from tests.helpers import compiles
from tests.libraries.tiny_models import tiny
from torch_xla.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch_xla.experimental.distributed_checkpoint import CheckpointManager, prime_optimizer
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel as FSDPv2

STEPS, FATAL_STEP = 7, 5


def small_llama():
    torch.manual_seed(0)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 131}
    return tiny("LlamaForCausalLM", **heads, **sizes, use_cache=False)


def batches():
    return list(torch.randint(131, (STEPS, 8, 16), generator=torch.Generator().manual_seed(0)))


def optimizer_for(model):
    # Adam divides by the gradient's size, which with the usual epsilon would magnify the rounding of tiny ones.
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)


def step(model, optimizer, tokens):
    optimizer.zero_grad()
    model(tokens, labels=tokens).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def distribute(way, model):
    """Return the model to call, and how its batches are sharded."""
    if way == "ddp":
        dist.init_process_group("xla", init_method="xla://")
        return torch.nn.parallel.DistributedDataParallel(model.to("xla")), None
    if way == "one":
        return model.to("xla"), None
    xr.use_spmd()
    if way == "fsdp":
        mesh = xs.get_1d_mesh("fsdp")
        policy = partial(transformer_auto_wrap_policy, transformer_layer_cls={type(model.model.layers[0])})
        return FSDPv2(model, mesh=mesh, auto_wrap_policy=policy), xs.ShardingSpec(mesh, ("fsdp", None))
    mesh = xs.Mesh(range(4), (2, 2), ("data", "model"))
    for name, weight in model.to("xla").named_parameters():
        if weight.dim() == 2:
            xs.mark_sharding(weight, mesh, (None, "model") if "o_proj" in name or "down" in name else ("model", None))
    return model, xs.ShardingSpec(mesh, ("data", None), minibatch=True)


def resume(manager, model, optimizer):
    if not manager.all_steps():
        return 0
    state = {"model": model.state_dict(), "optimizer": prime_optimizer(optimizer).state_dict()}
    manager.restore(done := manager.all_steps()[-1], state)
    optimizer.load_state_dict(state["optimizer"])
    xm.master_print(f"resumed after step {done}", flush=True)
    return done


def main(way, folder, victim=None):
    model = small_llama()
    wrapped, sharding = distribute(way, model)
    optimizer = optimizer_for(wrapped)
    manager = CheckpointManager(Path(folder, "checkpoints"), save_interval=3) if victim else None
    done = resume(manager, model, optimizer) if manager else 0
    own_rows = [batch.chunk(xr.process_count())[xr.process_index()] for batch in batches()[done:]]
    counts = []
    for number, tokens in enumerate(pl.MpDeviceLoader(own_rows, "xla", input_sharding=sharding), done + 1):
        if (number, done, victim) == (FATAL_STEP, 0, str(xr.process_index())):
            model.model.norm.weight.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
        step(wrapped, optimizer, tokens)
        torch_xla.sync()
        counts.append(compiles())
        if manager:
            manager.save(number, {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    assert counts[2] == counts[-1], counts
    xm.save((wrapped if way == "fsdp" else model).state_dict(), Path(folder, "weights.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
