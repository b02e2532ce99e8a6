"""How many threads a job uses."""

import os
import sys

from ..errors import FumoError

# A map worker's environment. The libraries read it when they are imported.
ONE_THREAD = dict.fromkeys(
    [
        "OMP_NUM_THREADS",
        "OPENBLAS_NUM_THREADS",
        "OPENCV_FOR_THREADS_NUM",
        "VIPS_CONCURRENCY",
        "ZARR_THREADING__MAX_WORKERS",
    ],
    "1",
)
MAX_WORKERS = 1024


def thread_count(workers: int | None = None) -> int:
    """`workers`, or else one for each core that this process may use."""
    if workers is not None and not 1 <= workers <= MAX_WORKERS:
        raise FumoError(f"--workers must be from 1 to {MAX_WORKERS:,}, not {workers}.")
    return workers or (len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1)
