"""Intensity maps that were made elsewhere, as `.npy` files."""

import io
from typing import IO

import numpy as np

from ..errors import BadInput
from ..images.pixels import read_bytes, resize
from ..settings import MapSettings, ScorerSettings, Shape
from .patches import patch_means, patch_size

_ROUNDING = 1e-3


def prior_shape(file: IO[bytes], path: str) -> Shape:
    """(height, width), from the header alone."""
    try:
        version = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(file)
    except ValueError:
        raise BadInput(f"{path} is not a .npy file") from None
    if len(shape) == 3 and 1 in (shape[0], shape[2]):
        shape = shape[:2] if shape[2] == 1 else shape[1:]
    if len(shape) != 2 or dtype.kind != "f":
        raise BadInput(f"{path} holds {dtype} of shape {shape}, not a two-dimensional map of floats")
    return shape[0], shape[1]


def read_prior(path: str, expected_hash: str, shape: Shape, size: Shape) -> np.ndarray:
    """A map of `shape`, resized to `size`, as float32 in [0, 1]."""
    try:
        prior = np.load(io.BytesIO(read_bytes(path, expected_hash))).reshape(shape).astype(np.float32)
    except ValueError as error:
        raise BadInput(f"{path} is truncated: {error}") from None
    if count := prior.size - np.count_nonzero(np.isfinite(prior)):
        raise BadInput(f"{path} has {count:,} non-finite values (NaN or infinity)")
    if prior.min() < -_ROUNDING or prior.max() > 1 + _ROUNDING:
        raise BadInput(f"{path} has values from {prior.min():g} to {prior.max():g}, outside [0, 1]")
    return np.clip(resize(np.ascontiguousarray(prior), size), 0, 1)


def patch_scores(intensity: np.ndarray, source_shape: Shape, scorer: ScorerSettings, maps: MapSettings) -> np.ndarray:
    """(rows, columns) float32 in [1, 5]: the scores that an (H, W) intensity in [0, 1] amounts to."""
    low, high = maps.score_range
    means = patch_means(intensity, source_shape, patch_size(source_shape, scorer))
    return np.clip(low + (high - low) * means, 1, 5)
