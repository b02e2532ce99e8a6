"""A patch's brightness as its score: the level that a scorer has to beat, and a way to a store with no model."""

import numpy as np

from ..priors.evidence import NOT_ASKED, Evidence
from ..priors.patches import logits_of, patch_means, spread_over_labels
from ..runtime.progress import log
from ..settings import BRIGHTNESS
from .kind import ScorerKind


class BrightnessScorer:
    photos_in_flight = 8

    def __init__(self, *_: object) -> None:
        log.info("Scoring by brightness on the CPU, in float32.")

    def fill(self, image: np.ndarray, evidence: Evidence) -> None:
        step = max(1, evidence.patch // 20)
        grey = image[::step, ::step].mean(axis=2, dtype=np.float32) / 255
        scores = 1 + 3 * patch_means(grey, evidence.shape, evidence.patch)
        evidence.logits[...] = logits_of(spread_over_labels(scores))
        evidence.box_query = NOT_ASKED

    def close(self) -> None:
        pass


KIND = ScorerKind(lambda settings, *_: settings.pinned_as(BRIGHTNESS), BrightnessScorer)
