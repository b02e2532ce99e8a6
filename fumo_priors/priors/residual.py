"""The high-frequency prior: what several dilated blurs take out of a photo."""

import cv2
import numpy as np


def lowpass(image: np.ndarray, levels: int) -> np.ndarray:
    """The last of the dilated blurs as (H, W, 3) uint8, within 0.55 of a level. The residual is the rest.

    Away from the border the blurs multiply out to two box filters, which cost the same at any width.
    """
    fixed_point = np.left_shift(image, 8, dtype=np.uint16)
    box = 2**levels
    reach = box - 1
    if min(image.shape[:2]) <= 4 * reach:
        blurred = _dilated_blurs(fixed_point, levels)
    else:
        blurred = cv2.blur(fixed_point, (box, box), anchor=(box // 2,) * 2)
        blurred = cv2.blur(blurred, (box, box), anchor=(box // 2 - 1,) * 2)
        blurred[:reach] = _dilated_blurs(fixed_point[: 2 * reach], levels)[:reach]
        blurred[-reach:] = _dilated_blurs(fixed_point[-2 * reach :], levels)[-reach:]
        blurred[:, :reach] = _dilated_blurs(fixed_point[:, : 2 * reach], levels)[:, :reach]
        blurred[:, -reach:] = _dilated_blurs(fixed_point[:, -2 * reach :], levels)[:, -reach:]
    return cv2.convertScaleAbs(blurred, alpha=1 / 256)


def _dilated_blurs(image: np.ndarray, levels: int) -> np.ndarray:
    for dilation in (2**level for level in range(levels)):
        image = cv2.copyMakeBorder(image, *[dilation] * 4, cv2.BORDER_REPLICATE)
        for _ in range(2):  # [1 2 1] / 4 is [1 1] / 2 twice.
            image = cv2.addWeighted(image[:-dilation], 0.5, image[dilation:], 0.5, 0)
            image = cv2.addWeighted(image[:, :-dilation], 0.5, image[:, dilation:], 0.5, 0)
    return image


def residual_of(image: np.ndarray, blurred: np.ndarray) -> np.ndarray:
    """(H, W, 3) float32, signed, on a scale of [0, 1], from a uint8 image and its `lowpass`."""
    residual = np.subtract(image, blurred, dtype=np.float32)
    return np.divide(residual, 255, out=residual)
