"""A sample's statistics, taken while its pixels are at hand so that no summary has to read them."""

import cv2
import numpy as np

from ..images.pairs import measure_pair
from ..images.pixels import resize
from ..priors.boxes import BoxStatus
from ..settings import Shape
from .records import SCORE_BINS, SIGNATURE_SIDE, Statistics

_SMALL_SHORT_SIDE = 256


def measure(
    mixed: np.ndarray,
    target: np.ndarray | None,
    intensity: np.ndarray,
    scores: np.ndarray,
    boxes: tuple[np.ndarray, BoxStatus],
    source_shape: Shape,
) -> Statistics:
    """From (H, W, 3) uint8 images, (H, W) uint8 intensity and (rows, columns) scores in [1, 5]."""
    grey = small_grey(mixed)
    bins = np.minimum((scores.ravel() - 1) * (SCORE_BINS / 4), SCORE_BINS - 1).astype(int)
    statistics = Statistics(
        mean_intensity=round(cv2.mean(intensity)[0] / 255, 5),
        lowest_score=round(float(scores.min()), 4),
        mean_score=round(float(scores.mean()), 4),
        highest_score=round(float(scores.max()), 4),
        score_counts=np.bincount(bins, minlength=SCORE_BINS).astype("<u4").tobytes(),
        box_count=len(boxes[0]),
        box_status=boxes[1],
        signature=signature(grey),
        cells=agreement_cells(intensity, mixed, mixed if target is None else target),
    )
    if target is not None:
        target_grey = small_grey(target)
        statistics.target_signature = signature(target_grey)
        statistics.pair, statistics.shift = measure_pair(grey, target_grey, source_shape)
    return statistics


def agreement_cells(intensity: np.ndarray, mixed: np.ndarray, target: np.ndarray) -> bytes:
    """`Statistics.cells`, from images on a scale of 0 to 255."""
    cells = [cell_means(image) for image in (intensity, mixed, cv2.absdiff(mixed, target))]
    return (np.stack(cells, axis=1) / 255).astype("<f4").tobytes()


def cell_means(image: np.ndarray) -> np.ndarray:
    """(cells,) means over pixels and channels of the whole squares of a third of the short side."""
    side = min(image.shape[:2]) // 3
    if side == 0:
        return np.empty(0)
    sums = [
        sum(cv2.sumElems(image[top : top + side, left : left + side]))
        for top in range(0, image.shape[0] - side + 1, side)
        for left in range(0, image.shape[1] - side + 1, side)
    ]
    return np.array(sums) / image[:side, :side].size


def small_grey(image: np.ndarray) -> np.ndarray:
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    factor = min(grey.shape) // _SMALL_SHORT_SIDE
    if factor < 2:
        return grey
    height, width = (side // factor for side in grey.shape)  # A whole factor takes OpenCV's fast path.
    return resize(grey[: height * factor, : width * factor], (height, width))


def signature(image: np.ndarray) -> bytes:
    """`Statistics.signature`, of (H, W, 3) uint8 RGB or (H, W) grey."""
    grey = small_grey(image) if image.ndim == 3 else image
    return resize(grey, (SIGNATURE_SIDE, SIGNATURE_SIDE)).tobytes()
