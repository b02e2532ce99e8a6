"""One random crop, flip and colour change, applied alike to a sample's images and cached priors."""

from dataclasses import dataclass

import cv2
import numpy as np

from fumo_priors.images import resize
from fumo_priors.maps import residual_of
from fumo_priors.patches import Shape
from fumo_priors.store.reader import Sample

from .settings import DataSettings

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
    colour: np.ndarray  # (3, 3): brightness, saturation and hue.
    contrast: float

    @classmethod
    def draw(cls, shape: Shape, crop: int, settings: DataSettings, rng: np.random.Generator) -> "Augmentation":
        side = crop
        if settings.short_sides:
            side = min(*shape, round(crop * min(shape) / rng.uniform(*settings.short_sides)))
        top, left = (int(rng.integers(length - side + 1)) for length in shape)
        flip_rows, flip_columns = rng.random(2) < 0.5 * settings.flip
        limits = np.array([settings.brightness, settings.contrast, settings.saturation, settings.hue])
        brightness, contrast, saturation, hue = rng.uniform(-limits, limits)
        saturate = (1 + saturation) * np.eye(3) - saturation * LUMA
        turn_hue = cv2.Rodrigues(np.full(3, 2 * np.pi * hue / np.sqrt(3)))[0]  # About the grey axis.
        colour = (1 + brightness) * turn_hue @ saturate
        return cls(top, left, side, crop, bool(flip_rows), bool(flip_columns), colour, 1 + contrast)

    def cut(self, image: np.ndarray) -> np.ndarray:
        """(crop, crop, ...) of an (H, W, ...) array."""
        image = resize(image[self.top : self.top + self.side, self.left : self.left + self.side], (self.crop,) * 2)
        if self.flip_rows or self.flip_columns:
            return cv2.flip(image, -1 if self.flip_rows and self.flip_columns else int(self.flip_columns))
        return image

    def apply(self, sample: Sample, with_priors: bool) -> Example:
        """Float32 (crop, crop, C) arrays: `mixed` and `target`, then the priors or else the reflection layer."""
        assert sample.target is not None
        mixed = self.cut(sample.mixed)
        matrix = self.contrast * self.colour
        # Contrast pivots on the mixed crop's mean grey in both images, so that they stay a pair.
        offset = (1 - self.contrast) * LUMA @ self.colour @ cv2.mean(mixed)[:3] / 255
        example = {
            "mixed": _recolour(mixed, matrix, offset),
            "target": _recolour(self.cut(sample.target), matrix, offset),
        }
        if with_priors:
            # The residual is a difference of two images, so the offset cancels.
            residual = residual_of(mixed, self.cut(sample.stored("lowpass")))
            example["residual"] = cv2.transform(residual, matrix)
            example["intensity"] = self.cut(sample.stored("intensity"))[..., None] / np.float32(255)
        else:
            layer = np.zeros_like(mixed) if sample.reflection is None else self.cut(sample.reflection)
            example["reflection"] = _recolour(layer, matrix, 0)
            example["has_reflection"] = np.array(sample.reflection is not None, np.float32)
        return example


def _recolour(image: np.ndarray, matrix: np.ndarray, offset: float) -> np.ndarray:
    result = cv2.transform(image.astype(np.float32), np.column_stack([matrix / 255, np.full(3, offset)]))
    return np.clip(result, 0, 1, out=result)
