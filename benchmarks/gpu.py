"""Every benchmark that a GPU changes, offline and on random weights: python -m benchmarks.gpu

It needs 40 GB of GPU memory for the float32 baseline, and 17 GB of temporary disk.
"""

import os
import subprocess
import sys

import torch

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("No GPU is visible. On a CPU, run benchmarks.scoring, training and removal.")
    print(torch.cuda.get_device_name(), flush=True)
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    # A process each, so that one's memory is gone before the next begins.
    statuses = [
        subprocess.call([sys.executable, "-m", f"benchmarks.{name}"], env=offline)
        for name in ("scoring", "training", "removal")
    ]
    sys.exit(any(statuses))
