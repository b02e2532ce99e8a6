"""Carrying a correction from the size that a model worked at to the photo's own size."""

import functools
import math

import cv2
import numpy as np

from fumo_priors.interface import resize

from ..methods.inputs import curve_terms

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
    """The (H, W, 3) uint8 `photo` along an (h, w, 9) float32 field of curves that spans it.

    It goes row by row, so that the floats stay in the processor's cache.
    """
    (height, width), result = photo.shape[:2], np.empty(photo.shape, np.uint8)
    constant, linear, square = curve_terms(*np.split(curve, 3, axis=2))
    terms = np.stack([255 * constant, linear, square / 255], axis=1)  # (h, 3, w, 3), for levels.
    widened = functools.lru_cache(2)(lambda row: cv2.resize(terms[row], (width, 3)).reshape(3, -1))
    places = ((np.arange(height) + 0.5) * len(curve) / height - 0.5).clip(0, len(curve) - 1)
    for place, row, changed in zip(places.tolist(), photo.reshape(height, -1), result.reshape(height, -1), strict=True):
        above, share = int(place), place % 1
        constant, linear, values = cv2.addWeighted(widened(above), 1 - share, widened(math.ceil(place)), share, 0)
        values *= (levels := row.astype(np.float32))
        values += linear
        values *= levels
        changed[:] = cv2.add(values[None], constant[None], dtype=cv2.CV_8U)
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
