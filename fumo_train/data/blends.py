"""Recipes that turn two photos into a mixed image, its target and its reflection layer.

Each takes two (S, S, 3) uint8 RGB crops and a generator, and gives three images of that shape.
"""

import cv2
import numpy as np
from numpy.random import Generator

from .optics import LEVELS, TO_LINEAR, Layers, add_lamps, camera, defocus, desaturate, log_uniform, look_up, tone_curve

_FIELD_SIDE = 128


def paper(scene: np.ndarray, other: np.ndarray, rng: Generator) -> Layers:
    """M = γ₁T + γ₂R − γ₁γ₂·T⊙R on sRGB values. The layers are T and the blurred R, both unscaled."""
    width = int(rng.choice([5, 7, 9, 11], p=[0.1, 0.2, 0.3, 0.4]))
    reflection = cv2.GaussianBlur(other, (width, width), rng.uniform(2, 5))
    # The formula is 1 − (1 − γ₁T)(1 − γ₂R).
    not_scene = look_up(scene, 1 - LEVELS[:, None] * rng.uniform(0.8, 1, 3))
    not_reflection = look_up(reflection, 1 - LEVELS[:, None] * rng.uniform(0.4, 1, 3))
    return cv2.convertScaleAbs(not_scene * not_reflection, alpha=-255, beta=255), scene, reflection


def varied(scene: np.ndarray, other: np.ndarray, rng: Generator) -> Layers:
    """Glass as a camera sees it. The reflection layer is the light that was added, as seen against black."""
    # Published photos are more vivid than the rooms and streets that people shoot through glass.
    scene, other = (desaturate(photo, rng.uniform(0.2, 1.3)) for photo in (scene, other))
    haze = rng.uniform(0, 0.02) * rng.integers(2)
    light = (TO_LINEAR[:, None] + haze) * 2 ** rng.uniform(-1.7, 0.5) * rng.uniform(0.88, 1.12, 3)
    develop = tone_curve(*rng.uniform(0, (0.08, 0.6)) * rng.integers(2))
    target = cv2.LUT(scene, develop(light.astype(np.float32))[None])
    if rng.random() < 0.08:
        return camera(target, rng), target, np.zeros_like(target)
    reflected = _reflected_light(other, rng)
    transmitted = look_up(scene, light * rng.uniform(0.85, 1) * rng.uniform(0.97, 1, 3))
    return camera(develop(transmitted + reflected), rng), target, develop(reflected)


def _reflected_light(photo: np.ndarray, rng: Generator) -> np.ndarray:
    side = len(photo)
    # A photo compresses the scene's contrast and clips its lamps; a reflection shows the light itself.
    curve = TO_LINEAR ** rng.uniform(0.9, 2.3)
    if rng.random() < 0.4:
        curve = curve * (1 + rng.uniform(1, 6) * np.clip((LEVELS - 0.88) / 0.12, 0, 1))
    brightness = log_uniform(rng, 0.01, 0.25)
    gain = brightness / max(0.01, curve[photo[::8, ::8]].mean())
    light = look_up(photo, curve[:, None] * gain * rng.uniform(0.8, 1.2, 3))
    light = cv2.multiply(light, cv2.cvtColor(_strength(side, rng), cv2.COLOR_GRAY2RGB))
    if rng.random() < 0.15:
        add_lamps(light, rng)
    if rng.random() < 0.35:  # The pane's two faces each reflect.
        shift = np.array([[1, 0, 0], [0, 1, 0]], np.float32)
        shift[:, 2] = np.rint(rng.uniform(-0.02, 0.02, 2) * side)
        ghost = cv2.warpAffine(light, shift, (side, side), flags=cv2.INTER_NEAREST, borderMode=cv2.BORDER_REFLECT)
        share = rng.uniform(0.2, 0.5)
        light = cv2.addWeighted(light, 1 - share, ghost, share, 0)
    return light if rng.random() < 0.45 else defocus(light, side * log_uniform(rng, 0.002, 0.025))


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
        field = cv2.GaussianBlur(field, (0, 0), log_uniform(rng, 0.7, 10))
    return cv2.resize(field, (side, side))
