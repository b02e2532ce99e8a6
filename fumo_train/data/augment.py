"""One random crop, flip and colour change, applied alike to a sample's images and cached priors."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from fumo_priors.interface import Shape, residual_of, resize, resize_extra

from ..settings import DataSettings

Example = dict[str, np.ndarray]
LUMA = np.array([0.299, 0.587, 0.114])


@dataclass
class Augmentation:
    top: int
    left: int
    side: int  # Of the square that is cut out.
    crop: int  # Of the result.
    flip_rows: bool
    flip_columns: bool
    transpose: bool
    colour: np.ndarray  # (3, 3): brightness, saturation and hue.
    contrast: float

    @classmethod
    def draw(cls, shape: Shape, crop: int, settings: DataSettings, rng: np.random.Generator) -> "Augmentation":
        side = crop
        if settings.short_sides:
            side = min(*shape, round(crop * min(shape) / rng.uniform(*settings.short_sides)))
        top, left = (int(rng.integers(length - side + 1)) for length in shape)
        flip_rows, flip_columns = rng.random(2) < 0.5 * settings.flip * np.array([settings.upside_down, True])
        limits = np.array([settings.brightness, settings.contrast, settings.saturation, settings.hue])
        brightness, contrast, saturation, hue = rng.uniform(-limits, limits)
        saturate = (1 + saturation) * np.eye(3) - saturation * LUMA
        turn_hue = cv2.Rodrigues(np.full(3, 2 * np.pi * hue / np.sqrt(3)))[0]  # About the grey axis.
        colour = (1 + brightness) * turn_hue @ saturate
        transpose = settings.flip and settings.transpose and rng.random() < 0.5
        return cls(top, left, side, crop, bool(flip_rows), bool(flip_columns), transpose, colour, 1 + contrast)

    def cut_extra(self, values: np.ndarray) -> np.ndarray:
        """Float32 (crop, crop, C). The values stay as they are, even if they stand for directions."""
        values = np.atleast_3d(resize_extra(values[self._square], (self.crop,) * 2))
        values = values[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]
        return np.array(values.swapaxes(0, 1) if self.transpose else values, np.float32, order="C")

    @property
    def _square(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.side), slice(self.left, self.left + self.side)

    def cut(self, image: np.ndarray) -> np.ndarray:
        """(crop, crop, ...) of an (H, W, ...) array."""
        image = resize(image[self._square], (self.crop,) * 2)
        if self.flip_rows or self.flip_columns:
            image = cv2.flip(image, -1 if self.flip_rows and self.flip_columns else int(self.flip_columns))
        return cv2.transpose(image) if self.transpose else image

    def apply(self, images: Example, with_reflection: bool = False, extra: Sequence[str] = ()) -> Example:
        """Float32 (crop, crop, C) arrays from uint8 ones: the pair, any priors, and on request its reflection."""
        mixed = self.cut(images["mixed"])
        matrix = self.contrast * self.colour
        # Contrast pivots on the mixed crop's mean grey in both images, so that they stay a pair.
        offset = (1 - self.contrast) * LUMA @ self.colour @ cv2.mean(mixed)[:3] / 255
        example = {
            "mixed": _recolour(mixed, matrix, offset),
            "target": _recolour(self.cut(images["target"]), matrix, offset),
        }
        if "intensity" in images:
            # The residual is a difference of two images, so the offset cancels.
            residual = residual_of(mixed, self.cut(images["lowpass"]))
            example["residual"] = cv2.transform(residual, matrix)
            example["intensity"] = self.cut(images["intensity"])[..., None] / np.float32(255)
        if with_reflection:
            layer = self.cut(images["reflection"]) if "reflection" in images else np.zeros_like(mixed)
            example["reflection"] = _recolour(layer, matrix, 0)
            example["has_reflection"] = np.array("reflection" in images, np.float32)
        return example | {name: self.cut_extra(images[name]) for name in extra}


def _recolour(image: np.ndarray, matrix: np.ndarray, offset: float) -> np.ndarray:
    result = cv2.transform(image.astype(np.float32), np.column_stack([matrix / 255, np.full(3, offset)]))
    return np.clip(result, 0, 1, out=result)
