"""Precomputing and inspecting 5,000 and 50,000 small pairs: python -m benchmarks.scale"""

import os
import shutil

import cv2
import numpy as np

from fumo_priors import open_store
from fumo_priors.images.pixels import encode
from tests.helpers import photo, write_toml

from .harness import command, scratch, seconds

COUNTS = (5_000, 50_000)
SCORER = ("--model", "brightness")


def write_pairs(folder, count, height=64, width=96):
    """Plain blends of crops, since the pictures matter less here than their number."""
    scenes, rng = [photo(seed, height + 136, width + 204) for seed in range(200)], np.random.default_rng(count)
    for role in ("blended", "transmission_layer"):
        (folder / role).mkdir(parents=True)
    for number in range(count):
        places = rng.integers((200, 136, 204), size=(2, 3))
        target, other = (scenes[n][y : y + height, x : x + width] for n, y, x in places)
        (folder / f"blended/{number}.jpg").write_bytes(encode(cv2.addWeighted(target, 0.9, other, 0.3, 0), ".jpg"))
        (folder / f"transmission_layer/{number}.jpg").write_bytes(encode(target, ".jpg"))
    return folder


def main(folder):
    for count in COUNTS:
        pairs, store = write_pairs(folder / str(count), count), folder / f"{count}.zarr"
        elapsed, memory, _ = command("precompute", pairs, "-o", store, *SCORER, "--size", 64)
        print(f"{count:,} pairs: {1000 * elapsed / count:.2f} ms each, main process {memory / 1e6:.0f} MB", flush=True)
    print(f"Files: {sum(path.is_file() for path in store.rglob('*')):,}")
    print(f"open_store: {seconds(lambda: open_store(store)):.2f} s")
    print(f"A rerun with nothing to do: {command('precompute', pairs, '-o', store)[0]:.1f} s")
    print(f"fumo inspect: {command('inspect', store)[0]:.2f} s")
    print(f"fumo curate: {command('curate', store, '-o', folder / 'curated.jsonl')[0]:.1f} s")
    settings = write_toml(folder / "maps.toml", {"maps": {"radius_in_patches": 0.5}})
    print(f"fumo compare --maps: {command('compare', store, '--maps', settings)[0]:.1f} s")
    twin = shutil.copytree(store, folder / "twin.zarr")
    print(f"Other map settings: {command('precompute', pairs, '-o', twin, '--config', settings)[0]:.0f} s")
    print(f"fumo compare: {command('compare', store, twin)[0]:.1f} s")
    command("precompute", folder / "curated.jsonl", "-o", twin, "--replace")
    print(f"fumo prune: {command('prune', twin)[0]:.1f} s")
    elapsed = command("inspect", store, "--html", folder / "report.html")[0]
    print(f"fumo inspect --html: {elapsed:.1f} s, {(folder / 'report.html').stat().st_size / 1e6:.1f} MB")


def compare_workers(pairs, size):
    with scratch() as folder:
        command("precompute", pairs, "-o", folder / "scored", *SCORER, "--size", size, "--only", "scores")
        times = []
        for workers in (1, 2):
            store = shutil.copytree(folder / "scored", folder / str(workers))
            os.sync()  # Or the job's own flushes would wait for the set-up's writes.
            times.append(command("precompute", pairs, "-o", store, "--workers", workers)[0])
    one, two = times
    print(f"The maps alone at size {size}: one worker {one:.0f} s, two {two:.0f} s, {one / two:.2f}×", flush=True)


if __name__ == "__main__":
    with scratch() as folder:
        main(folder)
        compare_workers(folder / str(COUNTS[-1]), 64)
        compare_workers(write_pairs(folder / "photos", 1000, 816, 1224), 768)
