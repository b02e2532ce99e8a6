"""Recipes that turn two photos into a mixed image, its target and its reflection layer.

Each takes two (S, S, 3) uint8 RGB crops and a generator, and gives three images of that shape.
"""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

from fumo_priors.interface import encode

Layers = tuple[np.ndarray, np.ndarray, np.ndarray]

_LEVELS = np.arange(256) / 255
_TO_LINEAR = np.where(_LEVELS <= 0.04045, _LEVELS / 12.92, ((_LEVELS + 0.055) / 1.055) ** 2.4)
_TO_SRGB = np.searchsorted((_TO_LINEAR[1:] + _TO_LINEAR[:-1]) / 2, np.arange(2**16) / 65535).astype(np.uint8)
_FIELD_SIDE = 128


def paper(scene: np.ndarray, other: np.ndarray, rng: Generator) -> Layers:
    """M = γ₁T + γ₂R − γ₁γ₂·T⊙R on sRGB values. The layers are T and the blurred R, both unscaled."""
    width = int(rng.choice([5, 7, 9, 11], p=[0.1, 0.2, 0.3, 0.4]))
    reflection = cv2.GaussianBlur(other, (width, width), rng.uniform(2, 5))
    # The formula is 1 − (1 − γ₁T)(1 − γ₂R).
    not_scene = _look_up(scene, 1 - _LEVELS[:, None] * rng.uniform(0.8, 1, 3))
    not_reflection = _look_up(reflection, 1 - _LEVELS[:, None] * rng.uniform(0.4, 1, 3))
    return cv2.convertScaleAbs(not_scene * not_reflection, alpha=-255, beta=255), scene, reflection


def varied(scene: np.ndarray, other: np.ndarray, rng: Generator) -> Layers:
    """Glass as a camera sees it. The reflection layer is the light that was added, as seen against black."""
    # Published photos are more vivid than the rooms and streets that people shoot through glass.
    scene, other = (_desaturate(photo, rng) for photo in (scene, other))
    haze = rng.uniform(0, 0.02) * rng.integers(2)
    light = (_TO_LINEAR[:, None] + haze) * 2 ** rng.uniform(-1.7, 0.5) * rng.uniform(0.88, 1.12, 3)
    develop = _tone_curve(rng)
    target = cv2.LUT(scene, develop(light.astype(np.float32))[None])
    if rng.random() < 0.08:
        return _camera(target, rng), target, np.zeros_like(target)
    reflected = _reflected_light(other, rng)
    transmitted = _look_up(scene, light * rng.uniform(0.85, 1) * rng.uniform(0.97, 1, 3))
    return _camera(develop(transmitted + reflected), rng), target, develop(reflected)


RECIPES: dict[str, Callable[[np.ndarray, np.ndarray, Generator], Layers]] = {"paper": paper, "varied": varied}


def _look_up(image: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Float32 from uint8, by a (256, 3) table with a column for each channel."""
    return cv2.LUT(image, table.astype(np.float32)[None])


def _desaturate(photo: np.ndarray, rng: Generator) -> np.ndarray:
    saturation = min(1, rng.uniform(0.2, 1.3))
    return cv2.transform(photo, saturation * np.eye(3) + (1 - saturation) / 3)


def _tone_curve(rng: Generator) -> Callable[[np.ndarray], np.ndarray]:
    """From linear float32 to uint8: sRGB, and in half of all cameras deeper blacks and more contrast on top."""
    black, contrast = rng.uniform(0, (0.08, 0.6)) * rng.integers(2)
    levels = np.clip((_LEVELS - black) / (1 - black), 0, 1)
    curve = np.rint(255 * (levels + contrast * levels * (1 - levels) * (2 * levels - 1))).astype(np.uint8)[_TO_SRGB]
    return lambda light: curve.take(cv2.addWeighted(light, 65535, light, 0, 0, dtype=cv2.CV_16U))


def _reflected_light(photo: np.ndarray, rng: Generator) -> np.ndarray:
    side = len(photo)
    # A photo compresses the scene's contrast and clips its lamps; a reflection shows the light itself.
    curve = _TO_LINEAR ** rng.uniform(0.9, 2.3)
    if rng.random() < 0.4:
        curve = curve * (1 + rng.uniform(1, 6) * np.clip((_LEVELS - 0.88) / 0.12, 0, 1))
    brightness = _log_uniform(rng, 0.01, 0.25)
    gain = brightness / max(0.01, curve[photo[::8, ::8]].mean())
    light = _look_up(photo, curve[:, None] * gain * rng.uniform(0.8, 1.2, 3))
    light = cv2.multiply(light, cv2.cvtColor(_strength(side, rng), cv2.COLOR_GRAY2RGB))
    if rng.random() < 0.15:
        _add_lamps(light, rng)
    if rng.random() < 0.35:  # The pane's two faces each reflect.
        shift = np.array([[1, 0, 0], [0, 1, 0]], np.float32)
        shift[:, 2] = np.rint(rng.uniform(-0.02, 0.02, 2) * side)
        ghost = cv2.warpAffine(light, shift, (side, side), flags=cv2.INTER_NEAREST, borderMode=cv2.BORDER_REFLECT)
        share = rng.uniform(0.2, 0.5)
        light = cv2.addWeighted(light, 1 - share, ghost, share, 0)
    return light if rng.random() < 0.45 else _defocus(light, side * _log_uniform(rng, 0.002, 0.025))


def _strength(side: int, rng: Generator) -> np.ndarray:
    """(side, side) float32 from 0 to about 2: even, drifting, or confined to part of the pane."""
    kind = rng.choice(["even", "drifting", "bounded"], p=[0.45, 0.3, 0.25])
    field = np.ones((_FIELD_SIDE, _FIELD_SIDE), np.float32)
    if kind == "drifting":
        knots = rng.normal(rng.uniform(0.2, 1), 0.8, rng.integers(2, 6, 2)).astype(np.float32)
        field = np.clip(cv2.resize(knots, field.shape, interpolation=cv2.INTER_CUBIC), 0, 2)
    elif kind == "bounded":  # Windows, doors and walls behind the camera.
        field *= rng.choice([0, 0.15])
        for _ in range(rng.integers(1, 4)):
            box = (rng.uniform(0, _FIELD_SIDE, 2), rng.uniform(0.15, 1.1, 2) * _FIELD_SIDE, rng.normal(0, 15))
            cv2.fillConvexPoly(field, cv2.boxPoints(box).astype(np.int32), rng.uniform(0.8, 2))
        field = cv2.GaussianBlur(field, (0, 0), _log_uniform(rng, 0.7, 10))
    return cv2.resize(field, (side, side))


def _add_lamps(light: np.ndarray, rng: Generator) -> None:
    side = len(light)
    colour = (_log_uniform(rng, 0.5, 6) * np.array([1, rng.uniform(0.8, 1), rng.uniform(0.5, 1.1)])).tolist()
    length = rng.normal(0, 0.15 * side, 2) * rng.integers(2)  # Tubes or bulbs.
    for start in rng.uniform(0, side, (rng.integers(1, 5), 2)):
        ends = (tuple(point.astype(int).tolist()) for point in (start, start + length))
        cv2.line(light, *ends, colour, max(1, round(side * rng.uniform(0.008, 0.04))))


def _defocus(light: np.ndarray, radius: float) -> np.ndarray:
    """Blur with a lens's disc, on a grid where the disc is a few pixels wide."""
    side = len(light)
    step = max(1, int(radius / 2))
    small = cv2.resize(light, (side // step,) * 2, interpolation=cv2.INTER_AREA) if step > 1 else light
    radius /= step
    offsets = np.arange(-int(radius + 0.5), int(radius + 0.5) + 1)
    disc = np.clip(radius + 0.5 - np.hypot(offsets, offsets[:, None]), 0, 1).astype(np.float32)
    return cv2.resize(cv2.filter2D(small, -1, disc / disc.sum()), (side, side))


def _camera(image: np.ndarray, rng: Generator) -> np.ndarray:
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


def _log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))
