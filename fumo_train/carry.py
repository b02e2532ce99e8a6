"""Carrying a correction from the size that a model worked at to the photo's own size."""

import cv2
import numpy as np

from fumo_priors.images import resize

_WINDOW = (9, 9)  # In working pixels.
_FLAT = 1.0  # The detail energy, in squared levels, below which the gain falls back to one.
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
    return cv2.addWeighted(photo, 1, change, strength, 0, dtype=cv2.CV_8U)


def _detail_gain(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """(h, w): the local regression slope of `after`'s finest detail on `before`'s."""
    old, new = (image - cv2.GaussianBlur(image, (3, 3), 0) for image in (before, after))
    shared, energy = (cv2.blur(cv2.transform(old * one, np.full((1, 3), 1 / 3)), _WINDOW) for one in (new, old))
    return np.clip((shared + _FLAT) / (energy + _FLAT), 0, _MOST_GAIN)
