"""The `glass` and `faint` recipes: a pane between a scene and a camera, in linear light."""

import cv2
import numpy as np
from numpy.random import Generator

from .optics import (
    TO_LINEAR,
    Layers,
    add_lamps,
    camera,
    defocus,
    desaturate,
    log_uniform,
    look_up,
    smooth_field,
    tone_curve,
    white_balance,
)
from .scenery import under_a_sky, vary_scene, with_glowing_lamps

_INDEX = 1.52  # Of window glass.
_GRID = 16  # On which smooth fields are drawn.


def glass(scene: np.ndarray, other: np.ndarray, rng: Generator) -> Layers:
    """Either (S, S, 3) input is a uint8 photo, or float32 linear light from a panorama.

    The target is what the camera sees with the same exposure and no pane. The layer is the reflected light alone.
    """
    return _through_a_pane(_exposed(scene, rng), other, rng, clean_share=0.12, strength=(0.6, 0.8))


def faint(scene: np.ndarray, other: np.ndarray, rng: Generator) -> Layers:
    """As `glass`, with more that a remover must leave alone: weaker reflections, more clean pairs and real lamps."""
    light = _exposed(scene, rng)
    light = with_glowing_lamps(light, rng) if rng.random() < 0.25 else light
    return _through_a_pane(light, other, rng, clean_share=0.25, strength=(0.33, 1.0))


def _through_a_pane(
    light: np.ndarray, other: np.ndarray, rng: Generator, clean_share: float, strength: tuple[float, float]
) -> Layers:
    """`strength` has the median of the reflection's brightness beside the scene's, and its logarithm's spread."""
    develop = tone_curve(*rng.uniform(0, (0.08, 0.8)) * (rng.random() < 0.8))
    target = develop(light)
    is_noisy = rng.random() < 0.3
    if rng.random() < clean_share:
        target = camera(target, rng) if is_noisy else target  # Or noise would be a sign of glass.
        return target, target, np.zeros_like(target)
    reflectance = _reflectance(len(light), rng)
    # The eye and the camera adapt to the scene, so what matters is how bright the other side is beside it.
    ratio = np.clip(np.exp(rng.normal(np.log(strength[0]), strength[1])), 0.02, 3)
    surroundings = _surroundings(other, rng) * reflectance
    reflected = surroundings * np.float32(ratio * 0.15 * (light.mean() / 0.15) ** 0.3 / max(surroundings.mean(), 1e-6))
    reflected = _through_the_lens(_from_both_faces(reflected, rng), rng)
    absorbed = 1 - rng.uniform(0, 0.05) * np.array([1, 0.3, 0.6], np.float32)  # Iron makes glass green.
    transmitted = light * (1 - np.minimum(reflectance, 0.2) * np.float32(rng.uniform(0.3, 1.2))) * absorbed
    mixed = develop((transmitted + reflected).astype(np.float32))
    return camera(mixed, rng) if is_noisy else mixed, target, develop(reflected)


def fresnel(angle: np.ndarray) -> np.ndarray:
    """The share of unpolarised light that a pane's two faces reflect together, at an angle of incidence in radians."""
    outside, inside = np.cos(angle), np.sqrt(1 - (np.sin(angle) / _INDEX) ** 2)
    faces = [((a - _INDEX * b) / (a + _INDEX * b)) ** 2 for a, b in ((outside, inside), (inside, outside))]
    return np.asarray(sum(face / (1 + face) for face in faces))


def _exposed(scene: np.ndarray, rng: Generator) -> np.ndarray:
    """Linear light, with one exposure and white balance for everything that follows."""
    if scene.dtype == np.uint8:
        light = look_up(desaturate(scene, rng.uniform(0.5, 1.5)), np.repeat(TO_LINEAR[:, None], 3, axis=1))
        exposure = 1.0 if rng.random() < 0.3 else 2 ** rng.uniform(-2.4, 0.8)
    else:
        light = _toward_grey(scene, rng)
        exposure = log_uniform(rng, 0.06, 0.4) / max(1e-6, np.minimum(light, np.quantile(light[::4, ::4], 0.95)).mean())
    return vary_scene((light * exposure).astype(np.float32), rng) * white_balance(rng, 0.2, -0.08)


def _reflectance(side: int, rng: Generator) -> np.ndarray:
    """(side, side, 1). It rises steeply toward the side of the frame where the view grazes the pane."""
    tilt, turn, half_view = np.radians(rng.uniform(0, 60)), rng.uniform(0, 2 * np.pi), rng.uniform(0.2, 0.6)
    x, y = np.meshgrid(*[np.linspace(-half_view, half_view, _GRID)] * 2)
    cosine = (np.cos(tilt) + np.sin(tilt) * (x * np.cos(turn) + y * np.sin(turn))) / np.sqrt(1 + x * x + y * y)
    return cv2.resize(fresnel(np.arccos(cosine.clip(0.2, 1))).astype(np.float32), (side, side))[..., None]


def _surroundings(other: np.ndarray, rng: Generator) -> np.ndarray:
    """The light on the camera's side, at any scale."""
    if other.dtype == np.uint8:  # A photo has compressed its scene's contrast, and clipped its lamps.
        curve = TO_LINEAR ** rng.uniform(1, 2.4) * (1 + rng.uniform(0, 4) * np.clip((TO_LINEAR - 0.75) * 4, 0, 1))
        light = look_up(desaturate(other, rng.uniform(0.5, 1.5)), np.repeat(curve[:, None], 3, axis=1))
        if rng.random() < 0.1:
            add_lamps(light, rng)
    else:  # The sun would take all the light, and clips in any camera.
        light = np.minimum(other, 60 * np.median(other[::4, ::4]) + 1e-6)
    if rng.random() < 0.45:
        light = under_a_sky(light, rng)
    if rng.random() < 0.3:  # The photographer, or a wall, hides part of it.
        shade = smooth_field(len(light), rng, rng.uniform(0, 1)) * log_uniform(rng, 1, 12)
        light = light * np.clip(shade, rng.uniform(0, 0.25), 1)[..., None]
    # Its colour is mostly that of its light, and what glass reflects is more often the sky than lamps.
    return (_toward_grey(light, rng) * white_balance(rng, 0.22, -0.2)).astype(np.float32)


def _toward_grey(light: np.ndarray, rng: Generator) -> np.ndarray:
    means = np.array(cv2.mean(light)[:3], np.float32) + 1e-6
    return light * (means.mean() / means) ** rng.uniform(0, 0.8)


def _from_both_faces(light: np.ndarray, rng: Generator) -> np.ndarray:
    """The far face gives a second image, shifted by an amount that grows with the pane's thickness."""
    side = len(light)
    shift = np.array([[1, 0, 0], [0, 1, 0]], np.float32)
    shift[:, 2] = rng.normal(0, side * log_uniform(rng, 0.0002, 0.015), 2)
    ghost = cv2.warpAffine(light, shift, (side, side), borderMode=cv2.BORDER_REFLECT)
    return cv2.addWeighted(light, 0.54, ghost, 0.46, 0)


def _through_the_lens(light: np.ndarray, rng: Generator) -> np.ndarray:
    """The camera focuses on the scene, and dust on the pane scatters some of the light evenly."""
    if rng.random() < 0.6:
        light = defocus(light, len(light) * log_uniform(rng, 0.004, 0.05))
    dust = rng.uniform(0, 0.2) * rng.random()
    return cv2.addWeighted(light, 1 - dust, np.full_like(light, cv2.mean(light)[:3]), dust, 0)
