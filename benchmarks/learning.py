"""Do the small presets learn? python -m benchmarks.learning WORK_FOLDER REAL_PAIRS_FOLDER [RUN_NAME...]

WORK_FOLDER/photos comes from scripts/fetch_photos.py. A rerun continues, and then reports only its own minutes.
"""

import sys
import time
from pathlib import Path

from fumo_priors import precompute
from fumo_train import evaluate, remove, synthesize, train

# (source photos, recipe, pairs, seed). The light scorer's head has seen none of these blends.
PAIRS = {
    "train-varied": ("train", "varied", 2400, 11),
    "train-paper": ("train", "paper", 5600, 12),
    "held-varied": ("holdout", "varied", 100, 13),
    "held-paper": ("holdout", "paper", 100, 14),
}
RUNS = {
    "coarse": ("coarse", None, {}),
    "refined": ("refine", "coarse", {}),
    "ragnet": ("ragnet", None, {}),
    "coarse-ungated": ("coarse", None, {"coarse": {"gate": "none"}}),
    "refined-ungated": ("refine", "coarse-ungated", {}),
}


def prepare(work, real):
    for name, (photos, recipe, count, seed) in PAIRS.items():
        synthesize(work / "photos" / photos, work / "pairs" / name, count, seed=seed, recipe=recipe, size=320)
    tests = {name: work / "pairs" / name for name in PAIRS if name.startswith("held")} | {"real": real}
    precompute(
        [work / "pairs" / name for name in PAIRS if name not in tests], work / "small.zarr", model="light", size=128
    )
    for name, source in tests.items():
        precompute(source, work / f"{name}.zarr", model="light", size=128)
    return tests


def main(work, real, names):
    tests = prepare(work, real)
    for name in names or RUNS:
        kind, first, config = RUNS[name]
        began, run = (time.perf_counter(), time.process_time()), work / "runs" / name
        train(kind, work / "small.zarr", run, preset="small", config=config, coarse=first and work / "runs" / first)
        minutes, core_minutes = (time.perf_counter() - began[0]) / 60, (time.process_time() - began[1]) / 60
        print(f"{name}: trained in {minutes:.1f} minutes, {core_minutes:.1f} core-minutes")
        for test, source in tests.items():
            remove(
                source, run, work / "outputs" / name / test, priors=None if name == "ragnet" else work / f"{test}.zarr"
            )
            scores = evaluate(work / "outputs" / name / test, source)
            figures = (f"{one['psnr']:.2f} dB, SSIM {one['ssim']:.3f}" for one in (scores, scores["input"]))
            print(f"  {test}: {'; the input has '.join(figures)}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), sys.argv[3:])
