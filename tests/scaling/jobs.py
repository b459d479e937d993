"""Starts jobs of several processes on this host's loopback address."""

import os
import socket
import subprocess
import sys
import tempfile
import textwrap
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).parents[2]
TIME_LIMIT = 420


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def torchrun(*arguments, processes=2, **environment):
    options = [f"--nproc-per-node={processes}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return python("-m", "torch.distributed.run", *options, *arguments, **environment)


def python(*arguments, **environment):
    """Run Python in the project's folder, expect success, and return what it printed."""
    command = [sys.executable, *map(str, arguments)]
    paths = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": paths} | environment
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as job:
        try:
            output = job.communicate(timeout=TIME_LIMIT)[0]
        finally:
            job.terminate()  # torchrun passes this on to its workers.
    assert job.returncode == 0, output
    return output


def ranks(source, size=2, present=None, awaited=None, **environment):
    """Run the source as these ranks of a job, with no launcher. Return the awaited ranks' statuses and output."""
    present = range(size) if present is None else present
    shared = os.environ | {"WORLD_SIZE": str(size), "MASTER_PORT": str(free_port()), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", textwrap.dedent(source)]
    with ExitStack() as stack:
        jobs = {}
        for rank in present:
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            variables = shared | environment | {"RANK": str(rank)}
            process = stack.enter_context(subprocess.Popen(command, cwd=ROOT, env=variables, stdout=log, stderr=log))
            stack.callback(process.kill)
            jobs[rank] = process, log
        results = []
        for process, log in (jobs[rank] for rank in awaited or present):
            status = process.wait(TIME_LIMIT)
            log.seek(0)
            results.append((status, log.read()))
        return results
