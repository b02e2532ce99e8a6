"""Removal with the published FUMO layout at full size beside the baseline, on random weights.

python -m benchmarks.removal [SHORT_SIDE [PHOTOS]]

The short side that both work at is 768 on a GPU and 256 on a CPU. Both get the intensity ready-made.
"""

import itertools
import subprocess
import sys

import cv2
import numpy as np
import torch
from PIL import Image

from fumo_priors import export_store, precompute
from fumo_priors.runtime.devices import where
from fumo_train import Remover, remove
from tests.helpers import read_lines, write_pairs
from tests.random_published import save_full_size_fumo

from . import baseline
from .harness import DEVICE, ON_GPU, compare, interleaved, scratch

_PEAK_WHILE_LOADING = """
import resource, sys, fumo_train
fumo_train.Remover(sys.argv[1], scorer="brightness").method
print(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def main(folder, side, count):
    with torch.device(DEVICE):
        weights = save_full_size_fumo(folder / "weights")
    size = sum(file.stat().st_size for file in weights.rglob("*") if file.is_file())
    peak = int(subprocess.check_output([sys.executable, "-c", _PEAK_WHILE_LOADING, weights], stderr=subprocess.DEVNULL))
    print(
        f"Loading {size / 1e9:.2f} GB of weights peaks at {peak / 1e9:.2f} GB, libraries included: {peak / size:.2f}×"
    )

    pairs = write_pairs(folder / "pairs", count, height=2 * side, width=3 * side)
    store = precompute(pairs, folder / "s.zarr", model="brightness", size=side).store
    rows, working = read_lines(export_store(store, folder / "export").manifest), (3 * side // 2, side)
    remover = Remover(weights, size=side, scorer="brightness")
    model, refiner = remover.weights.load().network.coarse, baseline.refiner()
    model, refiner, numbers = model.to(DEVICE), refiner.to(DEVICE), itertools.count()

    @torch.no_grad()
    def theirs():
        for row in rows:
            mixed = baseline.as_tensor(np.array(Image.open(row["conditioning_image"]).resize(working))).to(DEVICE)
            prior = torch.from_numpy(cv2.resize(np.load(row["prior"]), working))[None, None].to(DEVICE)
            result = refiner(coarse.refiner_input(mixed, prior, model.prompt)).clamp(0, 1)
            Image.fromarray((255 * result[0]).permute(1, 2, 0).byte().cpu().numpy()).save(folder / "theirs.png")

    def ours():
        assert remove(pairs, remover, folder / f"out-{next(numbers)}", priors=store).made == count

    with baseline.Coarse(model) as coarse:  # The first round also loads and warms up.
        slow, fast = interleaved(theirs, ours, rounds=3)
    compare(f"Removal, a photo, {where(DEVICE)}", slow / count, fast / count)


if __name__ == "__main__":
    numbers = [*map(int, sys.argv[1:]), *([768, 12] if ON_GPU else [256, 2])[len(sys.argv) - 1 :]]
    with scratch() as folder:
        main(folder, *numbers)
