"""From a model's reply to reflection boxes in source pixels."""

import re
from typing import Literal

import numpy as np

from ..settings import Shape

# `unreadable` and `failed` are not "no boxes": the first is a reply that makes no sense, the second no reply.
BoxStatus = Literal["found", "none", "unreadable", "failed", "not asked"]

_NUMBER = r"\s*[\"']?(-?\d{1,9}(?:\.\d+)?)[\"']?\s*"
_POINT = rf"[\[(]{_NUMBER},{_NUMBER}[\])]"
_BOX = re.compile(
    "|".join(
        [
            rf"[\[(]{_NUMBER},{_NUMBER},{_NUMBER},{_NUMBER}[\])]",
            rf"{_POINT}\s*,\s*{_POINT}",
            ",".join(rf"\s*\"{name}\"\s*:{_NUMBER}" for name in ("x1", "y1", "x2", "y2")),
        ]
    )
)
_SAYS_NONE = re.compile(r"\[\s*\]|^\W*none\W*$|\bthere (are|is) none\b|\bno (\w+ ){0,2}reflections?\b", re.IGNORECASE)


def parse_boxes(reply: str, extent: Shape, shape: Shape) -> tuple[np.ndarray, BoxStatus]:
    """(n, 4) float32 x1, y1, x2, y2 within a photo of `shape`, from a reply in which it spans `extent`.

    Bare lists and `bbox_2d` objects are read alike, fenced or not. A reply that was cut off keeps its whole
    boxes. Repeated boxes count once, and those less than a unit wide or high inside
    the photo are dropped. So a reply in fractions of the photo is unreadable.
    """
    numbers = [tuple(float(n) for n in match if n) for match in _BOX.findall(reply)]
    corners = np.sort(np.array(list(dict.fromkeys(numbers))).reshape(-1, 2, 2), axis=1)
    corners = np.clip(corners, 0, extent[::-1])
    is_box = (corners[:, 1] - corners[:, 0] >= 1).all(axis=1) & (corners > 1).any(axis=(1, 2))
    boxes = (corners[is_box] / extent[::-1] * shape[::-1]).reshape(-1, 4).astype(np.float32)
    if len(boxes):
        return boxes, "found"
    only_zeros = bool(numbers) and not np.any(numbers)
    return boxes, "none" if only_zeros or (not numbers and _SAYS_NONE.search(reply)) else "unreadable"
