"""The maps on one core, beside the baseline at the same output size: python -m benchmarks.maps PAIRS_FOLDER"""

import io
import os
import sys
from pathlib import Path

import cv2
import numpy as np

from fumo_priors import open_store, precompute
from fumo_priors.datasets.sources import read_source
from fumo_priors.images.pixels import content_hash, fit_short_side, read_image, resize
from fumo_priors.jobs.map_task import MapWork, make_part
from fumo_priors.priors.evidence import BoxQuery, Evidence
from fumo_priors.priors.intensity import intensity_map, to_levels
from fumo_priors.priors.patches import expected_scores
from fumo_priors.priors.residual import lowpass
from fumo_priors.runtime.threads import ONE_THREAD
from fumo_priors.settings import MapSettings, ScorerSettings
from fumo_priors.store.arrays import write_evidence
from tests.helpers import photo, save

from . import baseline
from .harness import command, compare, one_core, scratch, seconds


def random_evidence(shape):
    evidence = Evidence.blank(shape, ScorerSettings())
    evidence.logits[...] = np.random.default_rng(0).normal(0, 2, evidence.logits.shape)
    evidence.box_query = BoxQuery(shape, (1000, 1000), "[[100, 90, 610, 550], [400, 330, 950, 800]]")
    return evidence


def baseline_priors(image, evidence, size):
    prior = baseline.intensity(image, expected_scores(evidence.logits, 1), evidence.boxes()[0])
    return resize(prior, size), baseline.residual(baseline.as_tensor(resize(image, size)))


def our_priors(image, evidence, size):
    image = resize(image, min(size, image.shape[:2]))  # Once for both priors, as `make_part` does.
    return to_levels(intensity_map(image, evidence, MapSettings(), size)), lowpass(resize(image, size), 5)


def measure(source, short_side, folder):
    contents = open_store(precompute(source, folder / "s.zarr", model="brightness", size=short_side).store).contents
    files = [path for entry in read_source(source).entries for path in (entry.mixed, entry.target)]
    paths = {content_hash(io.BytesIO(Path(path).read_bytes())): path for path in files}
    rows = contents.complete
    jobs = [
        (read_image(paths[row.mixed]).copy(), random_evidence(row.shape), fit_short_side(row.shape, short_side))
        for row in rows
    ]
    times = [
        seconds(lambda priors=priors: [priors(*job) and None for job in jobs], 3)
        for priors in (baseline_priors, our_priors)
    ]
    compare(f"size {short_side}, both priors", *times)

    located = write_evidence(folder, "bench", {row.mixed: job[1] for row, job in zip(rows, jobs, strict=True)})
    works = [MapWork(row, job[2], paths, one, row.layers) for row, job, one in zip(rows, jobs, located, strict=True)]

    def their_files():
        for row, (_, evidence, size) in zip(rows, jobs, strict=True):
            np.save(folder / "prior.npy", baseline_priors(cv2.imread(paths[row.mixed]), evidence, size)[0])

    def our_store():
        for work in works:  # A part each, which is the worst case.
            assert not make_part(folder, "bench", contents.root, [work])

    compare(f"size {short_side}, from file to committed store", seconds(their_files, 3), seconds(our_store, 3))
    share = (
        seconds(lambda: [baseline.residual(baseline.as_tensor(resize(job[0], job[2]))) is None for job in jobs])
        / times[0]
    )
    pixels = 3 * sum(job[2][0] * job[2][1] for job in jobs)
    sizes = {
        name: sum(file.stat().st_size for file in folder.glob(f"*_bench/{name}/*"))
        for name in ("intensity", "lowpass", "mixed", "layers")
    }
    print(
        f"  the residual is {share:.0%} of the baseline's priors; bytes a pixel: "
        f"priors {(sizes['intensity'] + sizes['lowpass']) / pixels:.2f}, in all {sum(sizes.values()) / pixels:.2f}"
    )


def worker_memory(folder):
    for seed in range(48):
        for role in ("blended", "transmission_layer"):
            save(folder / f"d/{role}/{seed}.jpg", photo(2 * seed + len(role) % 2, 1000, 1500))
    save(folder / "d/blended/large.jpg", cv2.resize(photo(0), (16_320, 12_240)))
    save(folder / "d/transmission_layer/large.jpg", cv2.resize(photo(1), (16_320, 12_240)))
    worker = command("precompute", folder / "d", "-o", folder / "s.zarr", "--model", "brightness", "--workers", 1)[2]
    print(f"A worker's peak memory, on full parts and a 200-megapixel pair: {worker / 1e9:.2f} GB")


if __name__ == "__main__":
    if not ONE_THREAD.items() <= os.environ.items():  # A spare BLAS thread would spin on the one core.
        os.execve(sys.executable, sys.orig_argv, os.environ | ONE_THREAD)
    for size in ("native", 768):
        with scratch() as folder, one_core():
            measure(sys.argv[1], size, folder)
    with scratch() as folder:
        worker_memory(folder)
