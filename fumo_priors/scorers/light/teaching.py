"""What a head is taught about a sample, and how its answers are judged."""

from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np

from ...priors.agreement import BRIGHTNESS, Cells, spearman
from ...priors.evidence import NOT_ASKED, Evidence
from ...priors.intensity import boosted_patch_scores, intensity_map
from ...priors.patches import expected_scores, logits_of, patch_means, spread_over_labels
from ...settings import MapSettings
from ...store.reader import Sample
from ...store.statistics import agreement_cells


def labels_from_evidence(sample: Sample, maps: MapSettings) -> np.ndarray:
    """(rows, columns, 5) probabilities for its patches' scores, with the boxes' boost."""
    return spread_over_labels(boosted_patch_scores(sample.evidence, maps) if sample.evidence else sample.scores)


def labels_from_truth(sample: Sample, photo: np.ndarray, critical_difference: float) -> np.ndarray:
    """The same for how far `photo`, its mixed image or its target, is from its target."""
    difference = cv2.absdiff(photo, sample.target)
    grey = cv2.transform(difference.astype(np.float32), np.full((1, 3), 1 / (3 * 255)))
    means = patch_means(grey.reshape(sample.shape), sample.source_shape, sample.patch)
    return spread_over_labels(np.clip(1 + 4 * means / critical_difference, 1, 5))


class Answer(NamedTuple):
    sample: Sample
    is_clean: bool  # Whether the head saw the sample's target.
    probabilities: np.ndarray  # (rows, columns, 5)
    labels: np.ndarray


def judge(answers: Iterable[Answer], maps: MapSettings) -> dict[str, float]:
    ours, theirs, cells, intensities = [], [], [], {False: list[float](), True: list[float]()}
    for sample, is_clean, probabilities, labels in answers:
        photo = sample.target if is_clean and sample.target is not None else sample.mixed
        evidence = Evidence(sample.source_shape, sample.patch, logits_of(probabilities), NOT_ASKED)
        intensity = intensity_map(photo, evidence, maps)
        intensities[is_clean].append(float(intensity.mean()))
        if not is_clean:
            ours.append(expected_scores(evidence.logits, 1).ravel())
            theirs.append((labels @ np.arange(1, 6)).ravel())
            cells += [] if sample.target is None else [agreement_cells(255 * intensity, photo, sample.target)]
    predicted, taught = np.concatenate(ours), np.concatenate(theirs)
    judged = Cells(cells)
    agreement, brightness = judged.agreement(), judged.agreement(BRIGHTNESS)
    figures = {
        "teacher_correlation": float(np.nan_to_num(spearman(predicted, taught))),
        "teacher_error": float(np.abs(predicted - taught).mean()),
        "agreement": agreement.pooled,
        "agreement_within_image": agreement.within_image,
        "brightness_agreement": brightness.pooled,
        "mixed_intensity": float(np.mean(intensities[False])),
        "clean_intensity": float(np.mean(intensities[True])) if intensities[True] else None,
    }
    return {name: value for name, value in figures.items() if value is not None}
