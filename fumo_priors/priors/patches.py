"""The grid of patches that a photo is scored on, and the scores that label logits give."""

import numpy as np

from ..settings import LABELS, ScorerSettings, Shape


def patch_size(shape: Shape, settings: ScorerSettings) -> int:
    return max(rule for rule in settings.patch_sizes if max(shape) > rule[0])[1]


def grid_shape(shape: Shape, patch: int) -> Shape:
    """(rows, columns), counting the partial patches at the bottom and right."""
    return -(-shape[0] // patch), -(-shape[1] // patch)


def cut_patch(image: np.ndarray, patch: int, row: int, column: int) -> np.ndarray:
    """(patch, patch, 3) of an (H, W, 3) image, its edge replicated where the patch overhangs."""
    pixels = image[row * patch : (row + 1) * patch, column * patch : (column + 1) * patch]
    return np.pad(pixels, ((0, patch - pixels.shape[0]), (0, patch - pixels.shape[1]), (0, 0)), mode="edge")


def patch_edges(side: int, patch: int) -> np.ndarray:
    """Where the patches along a side begin, and where the last one ends."""
    return np.array([*range(0, side, patch), side])


def coverage(edges: np.ndarray, pixels: int, footprint: float = 1.0) -> np.ndarray:
    """(pixels, cells) float32: how much of each pixel's footprint lies in each cell, when both span a side."""
    starts = np.arange(pixels)[:, None] + 0.5 - footprint / 2
    overlap = np.diff(np.clip(edges * (pixels / edges[-1]), starts, starts + footprint), axis=1)
    return (overlap / overlap.sum(axis=1, keepdims=True)).astype(np.float32)


def averaging(side: int, patch: int, pixels: int) -> np.ndarray:
    """(patches, pixels) float32 that averages a side, drawn with that many pixels, within each patch."""
    weights = coverage(patch_edges(side, patch), pixels).T
    return weights / weights.sum(axis=1, keepdims=True)


def patch_means(field: np.ndarray, source_shape: Shape, patch: int) -> np.ndarray:
    """(..., rows, columns) means of a (..., h, w) map of any resolution that spans the photo."""
    down, across = (averaging(s, patch, n) for s, n in zip(source_shape, field.shape[-2:], strict=True))
    return down @ field @ across.T


def label_probabilities(logits: np.ndarray, temperature: float) -> np.ndarray:
    """(..., 5) float64 that sum to one, from (..., 5) logits."""
    weights = np.exp((logits - logits.max(axis=-1, keepdims=True)).astype(np.float64) / temperature)
    return weights / weights.sum(axis=-1, keepdims=True)


def expected_scores(logits: np.ndarray, temperature: float) -> np.ndarray:
    """(...) float32 in [1, 5], from (..., 5) logits."""
    return (label_probabilities(logits, temperature) @ np.arange(1, len(LABELS) + 1)).astype(np.float32)


def spread_over_labels(scores: np.ndarray) -> np.ndarray:
    """(..., 5) probabilities on the two nearest labels, whose expectation is the (...) score in [1, 5]."""
    return np.maximum(0, 1 - np.abs(scores[..., None] - np.arange(1, len(LABELS) + 1))).astype(np.float32)


def logits_of(probabilities: np.ndarray) -> np.ndarray:
    """Finite, even for a probability of zero."""
    return np.log(np.maximum(probabilities, 1e-9))


def label_shares(logits: np.ndarray) -> np.ndarray:
    """(patches,) how much of the model's probability fell on the five labels, for each of (..., 5) that is scored."""
    shares = np.exp(logits.reshape(-1, len(LABELS)).astype(np.float64)).sum(axis=1)
    return shares[~np.isnan(shares)].clip(max=1)
