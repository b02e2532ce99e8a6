"""How many threads a job uses."""

import os
import sys

from .errors import FumoError


def thread_count(workers: int | None = None) -> int:
    """`workers`, or else one for each core that this process may use."""
    if workers is not None and workers < 1:
        raise FumoError(f"--workers must be at least 1, not {workers}.")
    return workers or (len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1)
