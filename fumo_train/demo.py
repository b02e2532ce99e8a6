"""`run_demo`: the whole toolkit on the photos that scikit-image ships."""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from fumo_priors import inspect_store, precompute
from fumo_priors.interface import claim_folder, local_output, log, write_whole

from .data.synthesis import synthesize

_PHOTOS = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")


@dataclass
class DemoResult:
    report: Path
    summary: dict[str, Any]
    scores: dict[str, Any] | None = None  # From `evaluate`, if it trained.
    outputs: Path | None = None


def run_demo(output: str | Path = "fumo-demo", *, train: bool = False, pairs: int = 24, steps: int = 300) -> DemoResult:
    """Synthesise `pairs` pairs, precompute their priors with the light scorer and write the HTML report.

    With `train`, go on to train both small stages for `steps` steps each on other blends of the same photos, remove
    the reflections from the first pairs and score the results.
    """
    folder = local_output(output)
    claim_folder(folder, "demo.json", {"format": 1})
    for name in _PHOTOS:
        write_whole(folder / "photos" / name, (files("skimage.data") / name).read_bytes())
    log.info("Blending sample photos into pairs, and scoring them with fumo's light scorer (not the paper's prior).")
    synthesize(folder / "photos", folder / "pairs", pairs)
    precompute(folder / "pairs", folder / "priors.zarr", model="light", size=512)
    result = DemoResult(folder / "report.html", inspect_store(folder / "priors.zarr", html=folder / "report.html"))
    if train:
        result.outputs = folder / "removed"
        result.scores = _train_and_score(folder, result.outputs, 12 * pairs, steps)
    return result


def _train_and_score(folder: Path, outputs: Path, pairs: int, steps: int) -> dict[str, Any]:
    from . import evaluate, remove, train

    log.info("Training on other blends of the same five photos, which shows the steps but makes no useful model.")
    synthesize(folder / "photos", folder / "training-pairs", pairs, seed=1, size=256)
    store = precompute(folder / "training-pairs", folder / "training.zarr", model="light", size=128).store
    for kind, first_stage in (("coarse", None), ("refine", folder / "coarse")):
        run = train(kind, store, folder / kind, preset="small", steps=steps, coarse=first_stage)
        if run.step < run.steps:
            raise KeyboardInterrupt
    remove(folder / "pairs", folder / "refine", outputs, priors=folder / "priors.zarr", compare=True)
    return evaluate(outputs, folder / "pairs")
