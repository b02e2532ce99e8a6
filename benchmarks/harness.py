"""Timing, sample inputs and output that the benchmarks share."""

import os
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import psutil
import torch

from tests.helpers import FUMO

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")


def seconds(action, repeats=1, warm_up=0):
    """The fastest of `repeats` calls."""
    times = []
    for _ in range(warm_up + repeats):
        began = time.perf_counter()
        action()
        if ON_GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return min(times[warm_up:])


def interleaved(*actions, rounds=5):
    """Each one's fastest time, taking turns so that a slow spell of the machine meets them all."""
    return [min(times) for times in zip(*([seconds(one) for one in actions] for _ in range(rounds)), strict=True)]


def as_from_a_camera(image):
    """Enlarged to 12 megapixels, with a sensor's noise."""
    noise = np.random.default_rng(0).normal(0, 2, (3000, 4000, 1)).round().astype(np.int16).repeat(3, axis=2)
    return cv2.add(cv2.resize(image, (4000, 3000), interpolation=cv2.INTER_CUBIC), noise, dtype=cv2.CV_8U)


def compare(label, baseline, ours):
    print(f"{label}: baseline {baseline:.3f} s, fumo {ours:.3f} s, {baseline / ours:.2f}×", flush=True)


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="fumo-benchmark-") as folder:
        yield Path(folder)


def command(*arguments):
    """Run `fumo`. Gives its seconds, and the peak resident bytes of its main process and of its largest descendant."""
    began, main, child = time.perf_counter(), 0, 0
    with tempfile.TemporaryFile() as errors:
        process = psutil.Popen([FUMO, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=errors)
        children, tick = [], 0
        while process.poll() is None:
            main = max(main, _peak(process))
            if tick % 30 == 0:  # Finding children reads every process's record, which takes time from the job.
                children = process.children(recursive=True)
            child = max([child, *map(_peak, children)])
            tick += 1
            time.sleep(0.03)
        errors.seek(0)
        assert process.returncode == 0, errors.read().decode()
    return time.perf_counter() - began, main, child


def _peak(process):
    try:
        status = Path(f"/proc/{process.pid}/status").read_text()
        return 1024 * int(status.split("VmHWM:")[1].split()[0])
    except (OSError, IndexError):  # It has just ended.
        return 0


@contextmanager
def one_core():
    """For every thread of this process, since Zarr and libvips have threads of their own."""
    cores = os.sched_getaffinity(0)

    def allow(chosen):
        for thread in psutil.Process().threads():
            os.sched_setaffinity(thread.id, chosen)

    allow({min(cores)})
    yield
    allow(cores)
