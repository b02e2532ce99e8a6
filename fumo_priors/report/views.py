"""What is shown of one sample. The colour scales are fixed, so that any two samples can be compared."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from ..images.pixels import fit_long_side, resize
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
    is_relative: bool = False  # Whether the scale is each picture's own.


PHOTO = View("Photo")
SCORES = View("Patch scores and boxes", "inferno", 1, 5)
INTENSITY = View("Intensity", "inferno")
HIGH_FREQUENCY = View("High frequency", "gray")
GATE = View("Gate", "viridis", 1, 1 + BETA_MAX)
TRUTH = View("True reflection", "inferno")
ERROR = View("Intensity − truth", "RdBu_r", -1, 1)
REFLECTION = View("Reflection layer")
TARGET = View("Target")
VIEWS = (PHOTO, SCORES, INTENSITY, TRUTH, ERROR, HIGH_FREQUENCY, GATE, REFLECTION, TARGET)
BOX_COLOUR = "#22d3ee"
FULL_REFLECTION = 0.25  # The |mixed − target| that is drawn as intensity 1, as the light scorer is taught.


def extra_view(name: str) -> View:
    """A user's map has no known range, so each is drawn from its own lowest value to its highest."""
    return View(f"{name}, lowest to highest", "viridis", is_relative=True)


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
        full[TRUTH] = true_reflection(sample.mixed, sample.target)
        full[ERROR] = sample.intensity - full[TRUTH]
        full[TARGET] = sample.target
    if sample.reflection is not None:
        full[REFLECTION] = sample.reflection
    for name, values in sample.extra.items():
        first = np.atleast_3d(values)[..., 0].astype(float)
        full[extra_view(name)] = ((first - first.min()) / (np.ptp(first) or 1)).astype(np.float32)
    return {view: shrunk(picture, long_side) for view, picture in full.items()}


def true_reflection(mixed: np.ndarray, target: np.ndarray) -> np.ndarray:
    """(H, W) float32 on the intensity's scale."""
    difference = cv2.transform(cv2.absdiff(mixed, target).astype(np.float32), np.full((1, 3), 1 / 3))
    return np.minimum(difference / np.float32(255 * FULL_REFLECTION), 1)


def shrunk(picture: np.ndarray, long_side: int) -> np.ndarray:
    return resize(picture, fit_long_side(picture.shape[:2], min(long_side, max(picture.shape[:2]))))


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
        "extra": {
            name: {"type": f"{values.dtype} {values.shape}", "low": values.min().item(), "high": values.max().item()}
            for name, values in sample.extra.items()
        },
    }
