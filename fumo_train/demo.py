"""`run_demo`: the whole toolkit on the photos that scikit-image ships."""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import cv2

from fumo_priors import inspect_store, open_store, precompute
from fumo_priors.interface import Tables, claim_folder, encode, local_output, log, write_whole

from .data.synthesis import synthesize
from .evaluation.grid import Panel, draw_grid

_PHOTOS = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")
_TYPICAL_DECIBELS = 19


@dataclass
class DemoResult:
    report: Path
    summary: dict[str, Any]
    picture: Path  # Some pairs before and after the light remover.
    scores: dict[str, Any] | None = None  # From `evaluate`, if it trained.
    outputs: Path | None = None


def run_demo(output: str | Path = "fumo-demo", *, train: bool = False, pairs: int = 24, steps: int = 250) -> DemoResult:
    """Synthesise `pairs` pairs, precompute their priors with the light scorer and write the HTML report and a picture.

    With `train`, go on to fine-tune the light remover for `steps` steps on other blends of the same photos, remove
    the reflections from the first pairs and score the results.
    """
    folder = local_output(output)
    claim_folder(folder, "demo.json", {"format": 1})
    for name in _PHOTOS:
        write_whole(folder / "photos" / name, (files("skimage.data") / name).read_bytes())
    log.info("Blending sample photos into pairs, and scoring them with fumo's light scorer (not the paper's prior).")
    synthesize(folder / "photos", folder / "pairs", pairs)
    precompute(folder / "pairs", folder / "priors.zarr", model="light", size=512)
    summary = inspect_store(folder / "priors.zarr", html=folder / "report.html")
    result = DemoResult(folder / "report.html", summary, _draw_before_and_after(folder))
    if train:
        result.outputs = folder / "tuned-results"
        result.scores = _train_and_score(folder, result.outputs, steps)
    return result


def _draw_before_and_after(folder: Path) -> Path:
    """For each scene, the pair whose reflection is about as strong as real ones are, whatever comes of it."""
    from . import Remover

    samples = open_store(folder / "priors.zarr").values()
    typical_last = sorted(samples, key=lambda one: -abs(cv2.PSNR(one.mixed, one.target) - _TYPICAL_DECIBELS))
    before = [one.mixed for _, one in sorted({one.group: one for one in typical_last}.items())]
    after = Remover("light").remove_all(before)
    rows = [[Panel(image, caption) for image in images] for caption, images in (("before", before), ("after", after))]
    write_whole(picture := folder / "before-and-after.jpg", encode(draw_grid([], rows, 320), ".jpg"))
    return picture


def _train_and_score(folder: Path, outputs: Path, steps: int) -> dict[str, Any]:
    from . import evaluate, remove, train

    remove(folder / "pairs", "light", folder / "light-results")
    before = evaluate(folder / "light-results", folder / "pairs")["psnr"]
    log.info(f"The light remover scores {before:.2f} dB here. Fine-tuning it on other blends of the same five photos.")
    config: Tables = {
        "train": {"batch": 6, "learning_rate": 7e-4},
        "data": {"recipe": "varied", "crop": 256},
        "remover": {"repeats": 1, "error_floor": 2e-5},  # So that it minds harm to this recipe's nearly clean pairs.
    }
    run = train("remover", None, folder / "tuned", init="light", clean=folder / "photos", steps=steps, config=config)
    if run.step < run.steps:
        raise KeyboardInterrupt
    remove(folder / "pairs", run.run, outputs, compare=True)
    return evaluate(outputs, folder / "pairs")
