"""Carrying a correction from the size that a model worked at to the photo's own size."""

import cv2
import numpy as np

from fumo_priors.interface import resize

from ..methods.inputs import along_curve

_WINDOW = (7, 7)  # In working pixels.
_FLAT = 0.1  # The detail energy, in squared levels, below which the gain falls back to one.
_MOST_GAIN = 1.5


def carry(photo: np.ndarray, before: np.ndarray, after: np.ndarray, strength: float = 1.0) -> np.ndarray:
    """The (H, W, 3) uint8 `photo`, changed by `strength` times the change from `before` to `after`.

    `before` is the photo at the working size, (h, w, 3) uint8, and `after` is the result as float32 in [0, 1].
    Detail too fine for the working size is kept, and scaled as the model scaled the finest detail that it saw
    there: up where glass had dimmed the scene, down where the detail was the reflection's.
    """
    shape = photo.shape[:2]
    source, result = before.astype(np.float32), after * 255
    change = resize(result - source, shape).reshape(photo.shape)
    if photo.size > before.size:
        finer = resize(source, shape)
        np.subtract(photo, finer, out=finer)
        finer *= cv2.resize(_detail_gain(source, result) - 1, shape[::-1])[..., None]
        change += finer
    changed = cv2.add(photo, change, dtype=cv2.CV_8U)  # Clipped first, so that the blend is with the result itself.
    return cv2.addWeighted(photo, 1 - strength, changed, strength, 0)


def apply_curve(photo: np.ndarray, curve: np.ndarray) -> np.ndarray:
    """The (H, W, 3) uint8 `photo` along an (h, w, 9) float32 field of curves that spans it, in strips of rows."""
    height, width = photo.shape[:2]
    wide = [cv2.resize(curve[..., first : first + 3], (width, len(curve))) for first in (0, 3, 6)]
    places = ((np.arange(height) + 0.5) * len(curve) / height - 0.5).clip(0, len(curve) - 1)
    above, result = places.astype(int), np.empty_like(photo)
    for row in np.unique(above):  # Each strip lies between two of the field's rows.
        rows = slice(*np.searchsorted(above, [row, row + 1]))
        share = (places[rows] - row).astype(np.float32)[:, None, None]
        controls = (one[row] + share * (one[min(row + 1, len(one) - 1)] - one[row]) for one in wide)
        changed = along_curve(photo[rows] / np.float32(255), *controls)
        result[rows] = (255 * changed + 0.5).clip(0, 255)
    return result


def _detail_gain(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """(h, w): the local slope of `after`'s finest detail on `before`'s, times their squared correlation.

    Where the model has replaced part of that detail, what is finer still is even less likely to be the scene's.
    """
    old, new = (image - cv2.GaussianBlur(image, (3, 3), 0) for image in (before, after))
    shared, old_energy, new_energy = (
        cv2.blur(cv2.transform(product, np.full((1, 3), 1 / 3)), _WINDOW) + _FLAT
        for product in (old * new, old * old, new * new)
    )
    return np.clip(shared**3 / (old_energy**2 * new_energy), 0, _MOST_GAIN)
