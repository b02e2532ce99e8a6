"""What few photos show, and a remover would take for reflections: plain walls, shade and soft backgrounds."""

import cv2
import numpy as np
from numpy.random import Generator

from .optics import defocus, log_uniform, smooth_field, white_balance


def vary_scene(light: np.ndarray, rng: Generator) -> np.ndarray:
    """(S, S, 3) float32 linear light, from the same."""
    side = len(light)
    if rng.random() < 0.5:  # From a dull day to a harsh one.
        level = np.float32(light.mean() + 1e-6)
        light = level * cv2.pow(light / level, rng.uniform(0.7, 1.6))
    if rng.random() < 0.25:
        light = np.ascontiguousarray(light[..., rng.permutation(3)])
    if rng.random() < 0.4:
        light = _behind_walls(light, rng)
    if rng.random() < 0.2:  # A shadow.
        shade = white_balance(rng, 0.1, -0.15) * np.float32(rng.uniform(0.15, 0.7))
        light = light * (1 + _half_plane(side, rng, log_uniform(rng, 1, 30)) * (shade - 1))
    if rng.random() < 0.25:  # A shallow depth of field.
        far = np.clip(3 * smooth_field(side, rng, 0.2), 0, 1)[..., None]
        light = light + far * (defocus(light, side * log_uniform(rng, 0.006, 0.04)) - light)
    return light.astype(np.float32)


def _behind_walls(light: np.ndarray, rng: Generator) -> np.ndarray:
    """Painted surfaces with straight edges, uneven light and a little texture hide some of the scene."""
    side, level = len(light), light.mean()
    for _ in range(rng.integers(1, 4)):
        paint = np.exp(rng.normal(0, 0.6 * rng.random() ** 2, 3)) * min(0.9, level * log_uniform(rng, 0.5, 4))
        grain = cv2.resize(rng.standard_normal(rng.integers(8, side + 8, 2), np.float32), (side, side))
        lit = np.exp(rng.uniform(0, 0.3) * smooth_field(side, rng) + log_uniform(rng, 0.005, 0.12) * grain)
        wall = _half_plane(side, rng, 1)
        wall = wall * _half_plane(side, rng, 1) if rng.random() < 0.4 else wall
        light = light + wall * (lit[..., None] * paint.astype(np.float32) - light)
    return light


def _half_plane(side: int, rng: Generator, softness: float) -> np.ndarray:
    """(side, side, 1) in [0, 1], whose edge is `softness` pixels wide and mostly near level or upright."""
    turn = rng.integers(4) * np.pi / 2 + rng.normal(0, 0.6) * rng.random()
    places = np.arange(side, dtype=np.float32) - side / 2
    distance = places * float(np.cos(turn)) + places[:, None] * float(np.sin(turn)) - side * rng.uniform(-0.1, 0.4)
    return np.clip(distance / softness, 0, 1)[..., None]
