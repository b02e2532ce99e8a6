"""The user's own maps, such as depth or labels, from `.npy` and PNG files."""

import io
import re

import cv2
import numpy as np
from PIL import Image

from ..errors import BadInput
from ..images.pixels import read_bytes, resize
from ..settings import Shape

MOST_CHANNELS = 16
# The names that a sample, a batch or a network's inputs already have.
_TAKEN = {"mixed", "target", "reflection", "has_reflection", "intensity", "residual", "lowpass", "high_frequency"}
_TAKEN |= {"scaled_residual", "seed", "noise", "mixed_noise", "target_noise", "chances", "beta"}
_PNG_BITS = 24  # Where a PNG file gives them.


def is_extra_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w-]{0,63}", name)) and name not in _TAKEN


def read_extra(path: str, expected_hash: str | None, shape: Shape, size: Shape) -> np.ndarray:
    """The map of a photo of `shape`, as `fit_extra` gives it."""
    return fit_extra(_load(read_bytes(path, expected_hash), path), shape, size, path)


def fit_extra(values: np.ndarray, shape: Shape, size: Shape, name: str) -> np.ndarray:
    """(h, w) or (h, w, C) at `size`, from a map in the proportions of `shape`. Floats become float32."""
    if values.dtype.kind not in "buif" or not values.size:
        raise BadInput(f"{name} holds {values.dtype} of shape {values.shape}, which is no map of numbers")
    while values.ndim > 2 and 1 in (values.shape[0], values.shape[-1]) and values.shape[:2] != shape:
        values = values[0] if len(values) == 1 else values[..., 0]
    if values.ndim == 3 and len(values) <= MOST_CHANNELS < values.shape[2]:
        values = values.transpose(1, 2, 0)
    if values.ndim not in (2, 3) or values[0, 0].size > MOST_CHANNELS:
        raise BadInput(f"{name} has shape {values.shape}; a map is (H, W), or has up to {MOST_CHANNELS} channels")
    height, width = values.shape[:2]
    if abs(height * shape[1] - width * shape[0]) >= max(shape):  # More than rounding explains.
        raise BadInput(
            f"{name} is {width}×{height}, which has not the proportions of its {shape[1]}×{shape[0]} photo; "
            "if it shows the whole photo stretched, resize it to the photo's size"
        )
    if values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            values = values.astype(np.float32)
        if count := values.size - np.count_nonzero(np.isfinite(values)):
            raise BadInput(f"{name} has {count:,} non-finite values (NaN or infinity)")
    kind = np.uint8 if values.dtype == bool else values.dtype.newbyteorder("=")
    return resize_extra(np.ascontiguousarray(values[..., 0] if values.shape[2:] == (1,) else values, kind), size)


def resize_extra(values: np.ndarray, size: Shape) -> np.ndarray:
    """Floats are averaged. Whole numbers may be labels, so each pixel takes the nearest."""
    if values.shape[:2] == size:
        return values
    if values.dtype.kind != "f":
        rows, columns = (
            (2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(values.shape, size, strict=False)
        )
        return values[rows].take(columns, axis=1)
    if values.ndim == 3:  # OpenCV averages four channels at most.
        return np.dstack([resize_extra(np.ascontiguousarray(one), size) for one in values.transpose(2, 0, 1)])
    return resize(values, size) if size < values.shape else cv2.resize(values, size[::-1])


def _load(data: bytes, path: str) -> np.ndarray:
    try:
        if data.startswith(np.lib.format.MAGIC_PREFIX):
            return np.load(io.BytesIO(data))
        image = Image.open(io.BytesIO(data), formats=["PNG"])
        if data[_PNG_BITS] == 16 and not image.mode.startswith("I"):
            raise BadInput(f"{path} has several channels of 16 bits; save it as .npy")
        return np.asarray(image)
    except BadInput:
        raise
    except Exception:  # Each reader rejects bad bytes in its own way.
        raise BadInput(f"{path} is damaged, or is neither a .npy file of numbers nor a PNG") from None
