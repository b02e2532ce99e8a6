"""A local Dask cluster in a process of its own, which leaves the caller's environment and `__main__` alone."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ..errors import FumoError
from ..runtime.threads import ONE_THREAD

_WORKER_BYTES = 1.5 * 2**30
# Keep freed image buffers for the next photo: getting fresh pages costs as much as the filters.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**28), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


@contextmanager
def local_cluster(workers: int | None, most: int) -> Iterator[Callable[[], str]]:
    """Start it on loopback, by default with a worker for each core. Gives a call that waits for its address."""
    environment = os.environ | ONE_THREAD | KEEP_MEMORY | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(workers or 0), str(most)],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,  # Out of the reach of Ctrl-C, which is ours to handle.
        )

        def address() -> str:
            if process.stdout and (line := process.stdout.readline().strip()):
                return line
            errors.seek(0)
            raise FumoError(f"The local Dask cluster did not start:\n{errors.read()[-1000:]}")

        try:
            yield address
        finally:
            process.communicate()  # Closes its input, and waits until no worker holds its output any more.


def _serve(workers: int, most: int) -> None:
    """Until the caller closes our input or dies."""
    import dask
    import psutil
    from dask.system import CPU_COUNT
    from distributed import LocalCluster
    from distributed.system import MEMORY_LIMIT

    options = {
        "distributed.nanny.pre-spawn-environ": KEEP_MEMORY,
        "distributed.worker.profile.enabled": False,
        "distributed.admin.system-monitor.gil.enabled": False,
        "distributed.admin.low-level-log-length": 10,
    }
    with (
        suppress(OSError),
        tempfile.TemporaryDirectory() as scratch,
        dask.config.set(options, temporary_directory=scratch),
    ):
        cluster = LocalCluster(
            n_workers=min(most, workers or max(1, min(CPU_COUNT, int(MEMORY_LIMIT / 2 / _WORKER_BYTES)))),
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            memory_limit=0,  # Results are tiny, so there is nothing to spill; parts bound the memory.
        )
        print(cluster.scheduler_address, flush=True)
        sys.stdin.read()
    for child in psutil.Process().children():  # A part that is cut short never counts, so nothing need be finished.
        with suppress(psutil.Error):
            child.terminate()
    os._exit(0)


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
