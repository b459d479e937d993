"""Runs checks in a child process, so that a crash or a hang is one result among the others."""

import multiprocessing

from tests.opinfo.runner import Result, check

TIMEOUT_SECONDS = 600


def serve(connection, jobs, limit, seed):
    for name, dtype in jobs:
        connection.send(check(name, dtype, limit, seed))


def run(jobs, limit, seed):
    """Yields a result for each job. It forks, which spares each child the import of the database, so the calling
    process must not have used the device."""
    context = multiprocessing.get_context("fork")
    done = 0
    while done < len(jobs):
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=serve, args=(sender, jobs[done:], limit, seed), daemon=True)
        child.start()
        sender.close()
        try:
            while done < len(jobs):
                if not receiver.poll(TIMEOUT_SECONDS):
                    raise TimeoutError
                yield receiver.recv()
                done += 1
        except (EOFError, TimeoutError):
            child.join(1)
            cause = "timed out" if child.is_alive() else f"exit code {child.exitcode}"
            yield Result(*jobs[done], failures=[f"crash: {cause}"], crashed=True)
            done += 1
        finally:
            child.kill()
            child.join()
