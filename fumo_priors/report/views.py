"""What is shown of one sample. The colour scales are fixed, so that any two samples can be compared."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..images.pixels import resize
from ..priors.gate import BETA_MAX, gate, high_frequency
from ..store.contents import Contents
from ..store.reader import Sample
from ..store.records import SampleRow


@dataclass(frozen=True)
class View:
    title: str
    colours: str | None = None  # A Matplotlib colour map; None for a photo.
    low: float = 0.0
    high: float = 1.0


PHOTO = View("Photo")
SCORES = View("Patch scores and boxes", "inferno", 1, 5)
INTENSITY = View("Intensity", "inferno")
HIGH_FREQUENCY = View("High frequency", "gray")
GATE = View("Gate", "viridis", 1, 1 + BETA_MAX)
DIFFERENCE = View("True reflection |mixed − target|", "inferno", 0, 0.5)
REFLECTION = View("Reflection layer")
TARGET = View("Target")
VIEWS = (PHOTO, SCORES, INTENSITY, HIGH_FREQUENCY, GATE, DIFFERENCE, REFLECTION, TARGET)
BOX_COLOUR = "#22d3ee"


def pictures(sample: Sample, long_side: int) -> dict[View, np.ndarray]:
    """The sample's (h, w, 3) uint8 photos and (h, w) float maps, at most `long_side` long."""
    detail = high_frequency(sample.residual)
    full = {
        PHOTO: sample.mixed,
        INTENSITY: sample.intensity,
        HIGH_FREQUENCY: detail,
        GATE: gate(sample.intensity, detail),
    }
    if sample.target is not None:
        full[DIFFERENCE] = np.abs(np.subtract(sample.mixed, sample.target, dtype=np.float32)).mean(axis=2) / 255
        full[TARGET] = sample.target
    if sample.reflection is not None:
        full[REFLECTION] = sample.reflection
    scale = min(1, long_side / max(detail.shape))
    height, width = (max(1, round(side * scale)) for side in detail.shape)
    return {view: resize(picture, (height, width)) for view, picture in full.items()}


def details(contents: Contents, row: SampleRow) -> dict[str, Any]:
    """A sample's evidence as plain values."""
    sample = Sample(contents, row)
    probabilities = sample.probabilities
    return {
        "patch": sample.patch,
        "scores": sample.scores.astype(float).round(3).tolist(),
        "probabilities": None if probabilities is None else probabilities.round(3).tolist(),
        "boxes": sample.boxes.astype(float).round(1).tolist(),
        "box_reply": sample.box_reply,
    }
