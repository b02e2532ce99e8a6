"""Removal at a photo's full size: python -m benchmarks.carrying PAIRS_FOLDER [RUN]

The true target stands in for the model's output. RUN adds the memory that a 26-megapixel photo takes.
"""

import sys

import numpy as np

from fumo_priors.datasets.sources import read_source
from fumo_priors.images.pixels import fit_short_side, read_image, resize
from fumo_train.evaluation.metrics import psnr
from fumo_train.inference.full_resolution import carry
from tests.helpers import photo, save

from .harness import command, scratch

if __name__ == "__main__":
    for entry in read_source(sys.argv[1]).entries:
        mixed, target = read_image(entry.mixed), read_image(entry.target)
        for side in (side for side in (128, 768) if side < min(mixed.shape[:2])):
            size = fit_short_side(mixed.shape[:2], side)
            carried = psnr(carry(mixed, resize(mixed, size), resize(target, size) / np.float32(255)), target)
            upscaled = psnr(resize(resize(target, size), mixed.shape[:2]), target)
            print(f"{entry.id} from {side}: carried {carried:.3f} dB, upscaled {upscaled:.3f} dB")
    for run in sys.argv[2:]:
        with scratch() as folder:
            file = save(folder / "large.jpg", photo(0, 4160, 6240))
            elapsed, memory, _ = command("remove", file, "--model", run, "-o", folder / "out")
            print(f"A 26-megapixel photo: {elapsed:.1f} s with start-up, {memory / 1e9:.2f} GB")
