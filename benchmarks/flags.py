"""Each flag on planted faults and on sound pairs: python -m benchmarks.flags REAL_PAIRS CLEAN_PHOTOS [PAIRS]

Sound synthetic pairs are made with every recipe, PAIRS of each at each size. Every pair is then stored once as it
is, and once with one fault, so that the flags are those of real stores.
"""

import sys
from collections import Counter

import cv2
import numpy as np

from fumo_priors import inspect_store, precompute
from fumo_priors.datasets.sources import read_source
from fumo_priors.images.pixels import encode, read_image, resize, upright
from fumo_train import synthesize
from tests.helpers import write_lines

from .harness import scratch

SIZES = (128, 320, 768)
FAULTS = ("other-scene", "turned", "swapped", "no-difference", "shifted", "duplicate")


def saved_again(image):
    return cv2.imdecode(np.frombuffer(encode(image, ".jpg", 85), np.uint8), cv2.IMREAD_COLOR_RGB)


def planted(fault, mixed, target, other, rng):
    shape = mixed.shape[:2]
    if fault == "other-scene":
        return mixed, resize(other, shape)
    if fault == "turned":
        return mixed, upright(target, rng.integers(2, 9 if shape[0] == shape[1] else 5))
    if fault == "swapped":
        return target, mixed
    if fault == "no-difference":
        return saved_again(target), target
    if fault == "shifted":  # By 1.5 pixels to 4% of the side, in any direction.
        shift = rng.uniform(1.5, 0.04 * min(shape)) * np.exp(2j * np.pi * rng.random())
        matrix = np.c_[np.eye(2), (shift.real, shift.imag)]
        return mixed, cv2.warpAffine(target, matrix, shape[::-1], borderMode=cv2.BORDER_REFLECT)
    smaller = tuple(round(0.8 * side) for side in shape)
    return saved_again(resize(mixed, smaller)), resize(target, smaller)


def flags_of(rows, folder, size):
    store = precompute(write_lines(folder / "m.jsonl", rows), folder / "s.zarr", model="brightness", size=size).store
    return inspect_store(store)["flags"]


def measure(entries, size, rounds):
    """Gives the sound pairs' flags, and how many faults of each kind were planted and found."""
    rng, planted_count, found = np.random.default_rng(size), Counter(), Counter()
    sound = [
        {"id": f"{n} {one.id}", "mixed": one.mixed, "target": one.target, "reflection": one.reflection}
        for n, one in enumerate(entries)
    ]
    with scratch() as folder:
        wrongly, rows = flags_of(sound, folder, size), []
        for number, entry in enumerate(entries * rounds):
            fault = FAULTS[(number % len(entries) + 3 * (number // len(entries))) % len(FAULTS)]
            if fault == "swapped" and entry.reflection and not read_image(entry.reflection).any():
                continue  # With no reflection, the two are equal but for noise.
            others = [one for one in entries if (one.group or one.id) != (entry.group or entry.id)]
            images = map(read_image, (entry.mixed, entry.target, others[rng.integers(len(others))].target))
            row = {"id": f"{fault}/{number}"}
            for role, image in zip(("mixed", "target"), planted(fault, *images, rng), strict=True):
                row[role] = str(file := folder / f"{role}{number}.png")
                file.write_bytes(encode(image))
            rows.append(row)
            planted_count[fault] += 1
        flagged = {(one["id"], one["kind"]) for one in flags_of(sound + rows, folder, size)}
        found.update(kind for name, kind in flagged if name.startswith(f"{kind}/"))
    return wrongly, planted_count, found


def report(label, entries, size, rounds=1):
    wrongly, count, found = measure(entries, size, rounds)
    rates = ", ".join(f"{fault} {found[fault]}/{count[fault]}" for fault in FAULTS)
    print(
        f"{label} at {size}: found {rates}; {len({one['id'] for one in wrongly})} of {len(entries)} sound pairs flagged"
    )
    for one in wrongly:
        print("  {id}: {why}".format(**one), flush=True)


if __name__ == "__main__":
    count = int(sys.argv[3]) if sys.argv[3:] else 100
    for size in SIZES:
        report("Real", read_source(sys.argv[1], "all").entries, size, rounds=2)
        with scratch() as folder:
            made = [
                synthesize(sys.argv[2], folder / recipe, count, seed=size + number, recipe=recipe, size=size).manifest
                for number, recipe in enumerate(("varied", "paper", "glass"))
            ]
            report("Synthetic", [one for manifest in made for one in read_source(manifest, "all").entries], size)
