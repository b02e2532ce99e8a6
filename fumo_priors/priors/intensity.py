"""The intensity prior: a photo's patch scores, boosted inside its boxes and guided-filtered."""

import cv2
import numpy as np

from ..errors import FumoError
from ..images.pixels import resize
from ..settings import MapSettings, Shape
from .evidence import Evidence
from .patches import coverage, expected_scores, patch_edges

# The guided filter's coefficients are smooth, so they are computed on a grid where the radius is this.
_COARSE_RADIUS = 40


def require_guided_filter() -> None:
    # `cv2.ximgproc` outlives its functions when another wheel is installed over it.
    if not hasattr(getattr(cv2, "ximgproc", None), "guidedFilter"):
        raise FumoError(
            "cv2.ximgproc.guidedFilter is missing: another OpenCV wheel (vLLM brings one) has overwritten "
            "the contrib build. Repair it with:\n"
            "  pip install --force-reinstall --no-deps opencv-contrib-python-headless"
        )


def intensity_map(
    image: np.ndarray, evidence: Evidence, settings: MapSettings, size: Shape | None = None
) -> np.ndarray:
    """Float32 in [0, 1] at `size`, by default (H, W), for the photo as (H, W, 3) uint8 RGB at any size."""
    size = size or image.shape[:2]
    # Enlarging adds nothing that the filter could use, so it comes after the filter.
    image = resize(image, min(size, image.shape[:2]))
    shape = image.shape[:2]
    scale = max(shape) / max(evidence.shape)
    sigma = 0.3 * ((settings.guide_blur - 1) / 2 - 1) + 0.8
    blur_width = 2 * round(settings.guide_blur // 2 * scale) + 1
    guide = cv2.GaussianBlur(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), (blur_width,) * 2, sigma * scale)

    window = (2 * int(settings.radius_in_patches * evidence.patch) + 1) * scale
    radius, subsampling = max(1, round((window - 1) / 2)), 1.0
    if radius > _COARSE_RADIUS and min(shape) > _COARSE_RADIUS * window / (2 * _COARSE_RADIUS + 1):
        # This factor makes the coarse window span exactly the same part of the photo as the true one.
        radius, subsampling = _COARSE_RADIUS, (2 * _COARSE_RADIUS + 1) / window

    field = _field(evidence, shape, 1 / subsampling, settings)
    filtered = cv2.ximgproc.guidedFilter(guide, field, radius, settings.epsilon * 255**2, scale=subsampling)
    filtered = resize(filtered, size)
    return np.clip(filtered, 0, 1, out=filtered)


def stored_intensity(mixed: np.ndarray, evidence: Evidence, settings: MapSettings) -> np.ndarray:
    """(H, W) uint8 from the store's own (H, W, 3) copy of the photo, so that new settings need no source file."""
    size = mixed.shape[:2]
    guide = cv2.resize(mixed, evidence.shape[::-1]) if evidence.shape < size else mixed
    return to_levels(intensity_map(guide, evidence, settings, size))


def boosted_patch_scores(evidence: Evidence, settings: MapSettings) -> np.ndarray:
    """(rows, columns) in [1, 5]: each patch's mean score once the boxes have boosted parts of it."""
    cells, *edges = _cells(evidence, settings)
    down, across = (
        (edge[:-1] // evidence.patch == np.arange(count)[:, None]) * np.diff(edge)
        for edge, count in zip(edges, evidence.logits.shape, strict=False)
    )
    return (down @ cells @ across.T / np.outer(down.sum(axis=1), across.sum(axis=1))).clip(1, 5)


def _cells(evidence: Evidence, settings: MapSettings) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The boosted scores, which are constant between the edges of patches and boxes, and those y and x edges."""
    boxes = np.rint(evidence.boxes()[0]).astype(int)
    y_edges, x_edges = (
        np.unique([*patch_edges(side, evidence.patch), *box_edges.ravel()])
        for side, box_edges in zip(evidence.shape, (boxes[:, 1::2], boxes[:, ::2]), strict=True)
    )
    tops, lefts = y_edges[:-1, None], x_edges[:-1]
    cells = expected_scores(evidence.logits, settings.temperature)[tops // evidence.patch, lefts // evidence.patch]
    boosted = cells
    for x1, y1, x2, y2 in boxes:
        if settings.boost_rule == "authors":
            inside = np.minimum(settings.boost * boosted, settings.boost_cap)
        else:
            inside = np.maximum(cells, np.minimum(settings.boost * cells, settings.boost_cap))
        boosted = np.where((y1 <= tops) & (tops < y2) & (x1 <= lefts) & (lefts < x2), inside, boosted)
    return boosted, y_edges, x_edges


def _field(evidence: Evidence, shape: Shape, footprint: float, settings: MapSettings) -> np.ndarray:
    """The boosted scores as (H, W) float32 on the intensity's scale, unclamped.

    Each pixel averages `footprint` pixels around it, which keeps subsampling from moving the edges.
    """
    cells, y_edges, x_edges = _cells(evidence, settings)
    low, high = settings.score_range
    cells = (cells - low) / (high - low)
    return coverage(y_edges, shape[0], footprint) @ (cells @ coverage(x_edges, shape[1], footprint).T)


def to_levels(intensity: np.ndarray) -> np.ndarray:
    """uint8 from float32 in [0, 1]."""
    return cv2.convertScaleAbs(intensity, alpha=255)
