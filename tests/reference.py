"""The priors in float64, written straight from their definition and sharing no code with the product."""

import cv2
import numpy as np
from scipy.ndimage import uniform_filter


def intensity(image, scores, boxes):
    """(H, W) for an (H, W, 3) uint8 photo at source size."""
    height, width = image.shape[:2]
    long_side = max(height, width)
    patch = 200 if long_side > 1900 else 170 if long_side > 1000 else 130 if long_side > 750 else 80
    field = np.kron(scores.astype(np.float64), np.ones((patch, patch)))[:height, :width]
    inside = np.zeros(field.shape, bool)
    for x1, y1, x2, y2 in np.rint(boxes).astype(int):
        inside[y1:y2, x1:x2] = True
    field = np.where(inside, np.maximum(field, np.minimum(1.5 * field, 3.8)), field)

    guide = cv2.GaussianBlur(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), (23, 23), 0) / 255

    def mean(values):
        return uniform_filter(values, 2 * int(1.5 * patch) + 1, mode="reflect")

    slope = (mean(guide * field) - mean(guide) * mean(field)) / (mean(guide**2) - mean(guide) ** 2 + 0.01**2)
    filtered = mean(slope) * guide + mean(mean(field) - slope * mean(guide))
    return (np.clip(filtered, 1, 4) - 1) / 3


def residual(image, levels=5):
    """(H, W, 3), for the image scaled to [0, 1]."""
    height, width = image.shape[:2]
    current, total = image / 255, 0
    for r in (2**level for level in range(levels)):
        padded = np.pad(current, ((r, r), (r, r), (0, 0)), mode="edge")
        blurred = sum(
            row_weight * column_weight / 16 * padded[y * r : y * r + height, x * r : x * r + width]
            for y, row_weight in enumerate((1, 2, 1))
            for x, column_weight in enumerate((1, 2, 1))
        )
        total, current = total + current - blurred, blurred
    return total
