"""Light, lenses and cameras, as the recipes share them."""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

from fumo_priors.interface import encode

Layers = tuple[np.ndarray, np.ndarray, np.ndarray]

LEVELS = np.arange(256) / 255
TO_LINEAR = np.where(LEVELS <= 0.04045, LEVELS / 12.92, ((LEVELS + 0.055) / 1.055) ** 2.4)
_TO_SRGB = np.searchsorted((TO_LINEAR[1:] + TO_LINEAR[:-1]) / 2, np.arange(2**16) / 65535).astype(np.uint8)


def look_up(image: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Float32 from uint8, by a (256, 3) table with a column for each channel."""
    return cv2.LUT(image, table.astype(np.float32)[None])


def desaturate(photo: np.ndarray, saturation: float) -> np.ndarray:
    saturation = min(1, saturation)
    return cv2.transform(photo, saturation * np.eye(3) + (1 - saturation) / 3)


def tone_curve(black: float, contrast: float) -> Callable[[np.ndarray], np.ndarray]:
    """From linear float32 to uint8: sRGB, and on top of it deeper blacks and more contrast, both from 0 to 1."""
    levels = np.clip((LEVELS - black) / (1 - black), 0, 1)
    curve = np.rint(255 * (levels + contrast * levels * (1 - levels) * (2 * levels - 1))).astype(np.uint8)[_TO_SRGB]
    return lambda light: curve.take(cv2.addWeighted(light, 65535, light, 0, 0, dtype=cv2.CV_16U))


def add_lamps(light: np.ndarray, rng: Generator) -> None:
    side = len(light)
    colour = (log_uniform(rng, 0.5, 6) * np.array([1, rng.uniform(0.8, 1), rng.uniform(0.5, 1.1)])).tolist()
    length = rng.normal(0, 0.15 * side, 2) * rng.integers(2)  # Tubes or bulbs.
    for start in rng.uniform(0, side, (rng.integers(1, 5), 2)):
        ends = (tuple(point.astype(int).tolist()) for point in (start, start + length))
        cv2.line(light, *ends, colour, max(1, round(side * rng.uniform(0.008, 0.04))))


def defocus(light: np.ndarray, radius: float) -> np.ndarray:
    """Blur with a lens's disc, on a grid where the disc is a few pixels wide."""
    side = len(light)
    step = max(1, int(radius / 2))
    small = cv2.resize(light, (side // step,) * 2, interpolation=cv2.INTER_AREA) if step > 1 else light
    radius /= step
    offsets = np.arange(-int(radius + 0.5), int(radius + 0.5) + 1)
    disc = np.clip(radius + 0.5 - np.hypot(offsets, offsets[:, None]), 0, 1).astype(np.float32)
    return cv2.resize(cv2.filter2D(small, -1, disc / disc.sum()), (side, side))


def camera(image: np.ndarray, rng: Generator) -> np.ndarray:
    if rng.random() < 0.6:
        # Cutting from one tile of noise costs a tenth of drawing it for every pixel.
        tile = rng.standard_normal((127, 127, 3), np.float32) * np.float32(rng.uniform(0.3, 2.5))
        repeats = -(-len(image) // len(tile))
        noise = np.tile(np.rint(tile).astype(np.int16), (repeats, repeats, 1))[: len(image), : len(image)]
        image = cv2.add(image, noise, dtype=cv2.CV_8U)
    if rng.random() < 0.6:
        jpeg = np.frombuffer(encode(image, ".jpg", int(rng.integers(70, 98))), np.uint8)
        image = cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB)
    return image


def white_balance(rng: Generator, spread: float, warmth: float = 0) -> np.ndarray:
    """(3,) gains, mostly along the line from blue to yellow."""
    warmth, green = rng.normal((warmth, 0), (spread, spread / 4))
    return np.exp([warmth, green, -warmth]).astype(np.float32)


def smooth_field(side: int, rng: Generator, mean: float = 0) -> np.ndarray:
    """(side, side) float32, with a spread of about one and only a few hills."""
    knots = rng.normal(mean, 1, rng.integers(2, 5, 2)).astype(np.float32)
    return cv2.resize(knots, (side, side), interpolation=cv2.INTER_CUBIC)


def log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))
