"""Moving a shifted target back onto its photo."""

import cv2
import numpy as np

from .pairs import Shift, fine_shift

LARGEST_SHIFT = 0.05  # Of the short side. More would leave too wide a strip that the target does not show.
_WINDOW = 1024


def aligned(mixed: np.ndarray, target: np.ndarray, near: Shift) -> np.ndarray:
    """The (H, W, 3) uint8 `target`, which is off by about `near` pixels, lying on `mixed`.

    The strip that it leaves bare is filled with the photo, less the reflection that is seen just beside the strip.
    """
    greys = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (mixed, target))
    shift = np.array(fine_shift(next(greys), next(greys), (round(near[0]), round(near[1])), _WINDOW) or near)
    shift = np.where(np.abs(shift - shift.round()) < 0.1, shift.round(), shift)  # Whole pixels need no resampling.
    (height, width), flags = mixed.shape[:2], cv2.INTER_LANCZOS4 | cv2.WARP_INVERSE_MAP
    moved = cv2.warpAffine(
        target, np.c_[np.eye(2), shift], (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE
    )
    (left, top), (right, bottom) = (np.maximum(0, sign * shift).round().astype(int).tolist() for sign in (-1, 1))
    seen = np.s_[top : height - bottom, left : width - right]
    reflection = cv2.blur(np.subtract(mixed[seen], moved[seen], dtype=np.int16), (9, 9))
    reflection = cv2.copyMakeBorder(reflection, top, bottom, left, right, cv2.BORDER_REPLICATE)
    result = cv2.subtract(mixed, reflection, dtype=cv2.CV_8U)
    result[seen] = moved[seen]
    return result
