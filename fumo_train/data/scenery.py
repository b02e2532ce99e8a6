"""What few of the photos show, and a remover must know: plain walls, shade, soft backgrounds and skylines."""

import cv2
import numpy as np
from numpy.random import Generator

from .optics import defocus, log_uniform, smooth_field, white_balance


def vary_scene(light: np.ndarray, rng: Generator) -> np.ndarray:
    """(S, S, 3) float32 linear light, from the same."""
    side = len(light)
    if rng.random() < 0.5:  # From a dull day to a harsh one.
        level = np.float32(light.mean() + 1e-6)
        light = level * cv2.pow(light / level, rng.uniform(0.85, 1.7))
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


def under_a_sky(light: np.ndarray, rng: Generator) -> np.ndarray:
    """Its higher and brighter parts become a sky, so that the rest stands against it as trees and roofs do."""
    side, level = len(light), light.mean()
    outline = cv2.GaussianBlur(np.log(light.mean(2) / (level + 1e-6) + 0.05), (0, 0), log_uniform(rng, 0.3, 2))
    height = np.linspace(1, -1, side, dtype=np.float32)[:, None] * rng.uniform(0, 3)
    height = height + outline + rng.random() * smooth_field(side, rng)
    is_sky = np.clip(8 * (height - np.quantile(height[::4, ::4], rng.uniform(0.3, 0.85))), 0, 1)[..., None]
    colour = level * log_uniform(rng, 2, 12) * white_balance(rng, 0.2, -0.3)
    sky = colour * np.exp(0.2 * smooth_field(side, rng))[..., None]
    return np.asarray(light + is_sky * (sky - light), np.float32)


def with_glowing_lamps(light: np.ndarray, rng: Generator) -> np.ndarray:
    """Lamps or a sun in the scene itself, whose light the air and the lens spread as a reflection's veil would."""
    side, shapes = len(light), np.zeros(light.shape[:2], np.uint8)
    axes = side * log_uniform(rng, 0.02, 0.3) * np.array([1, log_uniform(rng, 0.15, 1) ** rng.integers(2)])
    for centre in rng.uniform(0, (side, 0.7 * side), (rng.integers(1, 4), 2)):
        cv2.ellipse(shapes, (centre, axes * rng.uniform(0.8, 1.2), rng.normal(0, 20)), 255, cv2.FILLED, cv2.LINE_AA)
    lamps = shapes / np.float32(255)
    small = cv2.resize(lamps, (48, 48), interpolation=cv2.INTER_AREA)
    halos = {most: cv2.GaussianBlur(small, (0, 0), sigma) for most, sigma in ((1, 1.2), (0.5, 4), (0.25, 12))}
    glow = sum(halo / (halo.max() + 1e-9) * most * rng.random() for most, halo in halos.items())
    spread = cv2.resize(glow, (side, side), interpolation=cv2.INTER_CUBIC).clip(0) + lamps * log_uniform(rng, 0.7, 5)
    return np.asarray(light * (1 - lamps[..., None]) + spread[..., None] * white_balance(rng, 0.2, 0.15), np.float32)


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
