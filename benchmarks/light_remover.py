"""The light remover's quality and speed: python -m benchmarks.light_remover [PAIRS_FOLDER...]

With folders, it scores them and their clean targets. Without, it times the command on large photos.
"""

import subprocess
import sys

import cv2
import numpy as np

from fumo_priors.datasets.sources import read_source
from fumo_priors.images.pixels import read_image
from fumo_train import Remover
from fumo_train.evaluation.metrics import psnr
from tests.helpers import photo, save, with_glare

from .harness import as_from_a_camera, command, interleaved, scratch

BATCH = 20


def quality(source):
    remover, rows = Remover("light"), []
    for entry in read_source(source, "all").entries:
        mixed, target = read_image(entry.mixed), read_image(entry.target)
        rows.append([psnr(image, target) for image in (mixed, remover(mixed), remover(target))])
    before, after, clean = np.minimum(rows, 60).T
    print(
        f"{source}: from {before.mean():.2f} to {after.mean():.2f} dB; {np.sum(after < before - 0.5)} of {len(rows)} "
        f"lose 0.5 dB. Targets: mean {clean.mean():.1f} dB, lowest {clean.min():.1f}, {np.sum(clean < 38)} under 38"
    )


def speed(folder):
    for seed in range(BATCH):
        large = as_from_a_camera(with_glare(photo(seed, 600, 800), seed))
        save(folder / f"photos/{seed}.jpg", large, quality=92)
    save(folder / "huge.jpg", cv2.resize(large, (16_300, 12_200)), quality=92)

    def remove(source, kind="jpeg"):
        with scratch() as output:
            return command("remove", source, "-o", output, "--model", "light", "--format", kind)

    torch, one = interleaved(
        lambda: subprocess.check_call([sys.executable, "-c", "import torch"]), lambda: remove(folder / "photos/0.jpg")
    )
    print(f"One 12-megapixel photo: {one:.2f} s, and `import torch` {torch:.2f} s: {one / torch:.2f}×", flush=True)
    print(f"{BATCH} of them, start-up included: {BATCH / remove(folder / 'photos')[0]:.2f} a second", flush=True)
    for kind in ("jpeg", "png"):
        elapsed, memory, _ = remove(folder / "huge.jpg", kind)
        print(f"199 megapixels to {kind}: {elapsed:.1f} s, {memory / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    for source in sys.argv[1:]:
        quality(source)
    if not sys.argv[1:]:
        with scratch() as folder:
            speed(folder)
