"""`torch_xla.launch` and `xmp.spawn`, and the addresses on which a job listens."""

import textwrap

import pytest

from tests.scaling.jobs import free_port, python, ranks, torchrun

pytestmark = [pytest.mark.slow, pytest.mark.cpu_platform("collectives between processes")]

PROGRAM = """
import sys, torch, torch_xla, torch_xla.core.xla_model as xm, torch_xla.distributed.xla_multiprocessing as xmp

def main(index, start):
    total = xm.all_reduce("sum", torch.tensor(start + index, device="xla"))
    sys.stdout.write(f"[{index} has {total.item()}]")

def fail(index):
    assert index == 0, "on purpose"
    main(index, 0)

if __name__ == "__main__":
"""


def script(folder, body):
    (folder / "main.py").write_text(PROGRAM + textwrap.indent(textwrap.dedent(body), "    "))
    return folder / "main.py"


def test_a_process_starts_for_each_device_and_a_failure_ends_them_all(tmp_path):
    body = """
        xmp.spawn(main, (100,), nprocs=2, start_method="fork")
        torch_xla.launch(main, (10,))
        try:
            torch_xla.launch(fail, start_method="fork")
        except torch.multiprocessing.ProcessRaisedException as error:
            print(error)
    """
    output = python(script(tmp_path, body), PJRT_DEVICE="CPU", CPU_NUM_DEVICES="3")
    for line in ("[0 has 201]", "[1 has 201]", "[0 has 33]", "[1 has 33]", "[2 has 33]", "on purpose"):
        assert line in output


def test_under_torchrun_launch_calls_the_function_in_place(tmp_path):
    output = torchrun(script(tmp_path, "torch_xla.launch(main, (10,))"), PJRT_DEVICE="CPU")
    assert output.count(" has ") == output.count(" has 21]") == 2


@pytest.mark.parametrize("address", ["", "127.0.0.2"])
def test_services_listen_on_the_given_address_alone_which_by_default_is_loopback(address):
    source = f"""
        import psutil, torch, torch.distributed as dist, torch_xla.distributed.xla_backend
        import torch_xla.debug.profiler as xp
        dist.init_process_group("xla", init_method="xla://")
        dist.all_reduce(x := torch.ones(1, device="xla"))
        assert x.item() == 2
        server = xp.start_server({free_port()}, {f"address={address!r}" if address else ""})
        own = [psutil.Process(), *psutil.Process().children()]
        found = [c.laddr.ip for process in own for c in process.net_connections() if c.status == "LISTEN"]
        print("listening:", *{{ip.removeprefix("::ffff:") for ip in found}}, ".")
        dist.barrier()
    """
    for status, output in ranks(source, PJRT_DEVICE="CPU", MASTER_ADDR=address):
        assert status == 0, output
        assert f"listening: {address or '127.0.0.1'} ." in output


def test_gloos_socket_threads_alone_give_up_preemption():
    source = """
        import os, torch, torch.distributed as dist, torch_xla.distributed.xla_backend
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        dist.init_process_group("xla", init_method="xla://")
        dist.all_reduce(x := torch.ones(1, device="xla"))
        assert x.item() == 2
        policies = [os.sched_getscheduler(int(thread)) for thread in os.listdir("/proc/self/task")]
        assert policies.count(os.SCHED_BATCH) == 3, policies  # The peers' group, the backend's and XLA's.
        assert os.sched_getscheduler(0) == os.SCHED_OTHER
        dist.barrier()
    """
    for status, output in ranks(source):
        assert status == 0, output
