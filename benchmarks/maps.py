"""The maps on one core, beside the baseline at the same output size.

python -m benchmarks.maps PAIRS_FOLDER [768] [native] [camera] [alone] [memory]

`alone` leaves out the targets, which the baseline never reads. The baseline is timed twice: in a plain process, as its
authors run it, and in one that never gives memory back, which spares it the cost of fresh pages.
"""

import functools
import math
import multiprocessing
import os
import sys
import uuid
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from unittest import mock

import cv2
import numpy as np

from fumo_priors import open_store, precompute
from fumo_priors.datasets.sources import read_source
from fumo_priors.images.pixels import read_image, resize
from fumo_priors.jobs.cluster import KEEP_MEMORY
from fumo_priors.jobs.map_task import MapWork, make_parts
from fumo_priors.priors.evidence import BoxQuery, Evidence
from fumo_priors.priors.intensity import stored_intensity
from fumo_priors.priors.patches import expected_scores
from fumo_priors.priors.residual import lowpass
from fumo_priors.runtime.threads import ONE_THREAD
from fumo_priors.settings import MapSettings, ScorerSettings
from fumo_priors.store.arrays import write_evidence
from fumo_priors.store.contents import SourceFiles
from fumo_priors.store.location import bytes_below
from tests.helpers import photo, save

from . import baseline
from .harness import as_from_a_camera, command, compare, interleaved, one_core, scratch

LEAST_PHOTOS = 20  # In each run. Fewer are taken several times over.
PART = 5  # Samples. A job's parts at 768 hold up to 23, which is kinder to fumo.
NEVER_FREE = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}


def random_evidence(shape):
    evidence = Evidence.blank(shape, ScorerSettings())
    evidence.logits[...] = np.random.default_rng(0).normal(0, 2, evidence.logits.shape)
    evidence.box_query = BoxQuery(shape, (1000, 1000), "[[100, 90, 610, 550], [400, 330, 950, 800]]")
    return evidence


decoded = functools.cache(read_image)


def baseline_priors(image, evidence, size):
    prior = baseline.intensity(image, expected_scores(evidence.logits, 1), evidence.boxes()[0])
    return resize(prior, size), baseline.residual(baseline.as_tensor(resize(image, size)))


def our_priors(image, evidence, size):
    mixed = resize(image, size)
    return stored_intensity(mixed, evidence, MapSettings()), lowpass(mixed, 5)


def priors_of(function, photos):
    for file, evidence, size in photos:
        function(decoded(file), evidence, size)


def their_files(folder, photos):
    for file, evidence, size in photos:
        np.save(folder / uuid.uuid4().hex, baseline_priors(cv2.imread(file), evidence, size)[0])


@contextmanager
def in_a_process(action, environment):
    """Gives a call that runs `action` in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict(os.environ, environment):
            process.submit(action).result()
        yield lambda: process.submit(action).result()


def race(label, theirs, ours):
    with in_a_process(theirs, {}) as plainly, in_a_process(theirs, NEVER_FREE) as helped:
        plain_time, helped_time, our_time = interleaved(plainly, helped, ours)
    compare(label, plain_time, our_time)
    compare("  if the baseline never gives memory back", helped_time, our_time)


def write_camera_pairs(folder, source):
    for number, entry in enumerate(read_source(source, "all").entries):
        for role, file in (("blended", entry.mixed), ("transmission_layer", entry.target)):
            save(folder / f"{role}/{number}.jpg", as_from_a_camera(read_image(file)), quality=92)
    return folder


def measure(label, source, short_side, folder):
    contents = open_store(precompute(source, folder / "s.zarr", model="brightness", size=short_side).store).contents
    rows, find = contents.complete, SourceFiles(contents.path).find
    pixels = sum(math.prod(contents.stored_shape(row)) for row in rows)
    sizes = {kind: bytes_below(one) / pixels for kind, one in contents.folders.items() if kind != "extra"}
    evidence = {row.mixed: random_evidence(row.shape) for row in rows}
    located = dict(zip(evidence, write_evidence(folder, "bench", evidence), strict=True))
    copies = -(-LEAST_PHOTOS // len(rows))
    works = [
        MapWork(
            row, contents.stored_shape(row), {one: find(one) for one in row.files}, located[row.mixed], row.needs, {}
        )
        for row in rows
    ]
    photos = [(find(work.sample.mixed), evidence[work.sample.mixed], work.size) for work in works] * copies

    def our_store():
        for _ in range(copies):
            for start in range(0, len(works), PART):
                assert not make_parts(contents.path, "bench", contents.root, works[start : start + PART])

    label = f"{label}, size {short_side}"
    race(f"{label}, both priors", *(functools.partial(priors_of, one, photos) for one in (baseline_priors, our_priors)))
    race(f"{label}, from file to committed store", functools.partial(their_files, folder, photos), our_store)
    parts = ", ".join(f"{kind} {size:.2f}" for kind, size in sizes.items())
    print(f"  bytes a pixel: {parts}; the whole store {sum(sizes.values()):.2f}", flush=True)


def worker_memory(folder):
    for seed in range(48):
        for role in ("blended", "transmission_layer"):
            save(folder / f"d/{role}/{seed}.jpg", photo(2 * seed + len(role) % 2, 1000, 1500))
    save(folder / "d/blended/large.jpg", cv2.resize(photo(0), (16_320, 12_240)))
    save(folder / "d/transmission_layer/large.jpg", cv2.resize(photo(1), (16_320, 12_240)))
    worker = command("precompute", folder / "d", "-o", folder / "s.zarr", "--model", "brightness", "--workers", 1)[2]
    print(f"A worker's peak memory, on full parts and a 200-megapixel pair: {worker / 1e9:.2f} GB")


if __name__ == "__main__":
    # As a worker runs. A spare BLAS thread would spin.
    if not (ONE_THREAD | KEEP_MEMORY).items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | ONE_THREAD | KEEP_MEMORY)
    for name in KEEP_MEMORY:  # This process has read them, and its children shall not.
        del os.environ[name]
    for case in sys.argv[2:] or ("768", "native", "camera", "alone", "memory"):
        with scratch() as folder, one_core():
            if case == "memory":
                worker_memory(folder)
            elif case == "camera":
                measure("12 megapixels", write_camera_pairs(folder / "pairs", sys.argv[1]), 768, folder)
            elif case == "alone":
                measure("Photos alone", f"{sys.argv[1]}/blended", 768, folder)
            else:
                measure("As given", sys.argv[1], case, folder)
