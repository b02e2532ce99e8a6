"""Pairing and synthesis: python -m benchmarks.datasets"""

import cv2
import numpy as np

from fumo_priors.images.pixels import encode
from fumo_train.data.blends import RECIPES
from tests.helpers import photo

from .harness import command, scratch, seconds


def pairing(folder):
    for role, suffix in (("blended", "jpg"), ("transmission_layer", "png")):
        (folder / "d" / role).mkdir(parents=True)
        for number in range(50_000):
            (folder / f"d/{role}/{number}.{suffix}").touch()
    print(f"Pairing 100,000 files: {command('manifest', folder / 'd', '-o', folder / 'm.jsonl')[0]:.1f} s")


def synthesis(name, count=100):
    cv2.setNumThreads(1)
    crops = [photo(seed, 512, 512) for seed in range(count + 1)]
    rng, made = np.random.default_rng(0), []
    blending = seconds(lambda: made.extend(RECIPES[name](*crops[n : n + 2], rng) for n in range(count)))
    encoding = seconds(lambda: [len(encode(layer)) for layers in made for layer in layers])
    print(f"A {name} pair: blending {1000 * blending / count:.1f} ms, PNG encoding {1000 * encoding / count:.1f} ms")


if __name__ == "__main__":
    with scratch() as folder:
        pairing(folder)
    for name in RECIPES:
        synthesis(name)
