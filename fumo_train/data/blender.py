"""From clean photos and panoramas to one blended pair, for `synth` and for the loader alike."""

import functools
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from fumo_priors import FumoError
from fumo_priors.interface import content_hash, expanded, fit_short_side, read_bytes, read_image, resize
from fumo_priors.interface.datasets import Photo

from .blends import paper, varied
from .glass import faint, glass
from .optics import Layers

RECIPES: dict[str, Callable[[np.ndarray, np.ndarray, Generator], Layers]] = {
    "paper": paper,
    "varied": varied,
    "glass": glass,
    "faint": faint,
}
_SMALLEST_CROP = 0.4  # Of the photo's short side.
_CACHE_BYTES = 1.5 * 2**30
_PANORAMA_SHARE = 0.5  # Of the reflections.


class Blender:
    """Blends squares of side `size`. `panoramas` is a folder of equirectangular `.hdr` files."""

    def __init__(self, recipe: str, size: int, panoramas: str | Path | None) -> None:
        if recipe not in RECIPES:
            raise FumoError(f"--recipe takes {', '.join(RECIPES)}, not {recipe!r}.")
        if panoramas and recipe not in ("glass", "faint"):
            raise FumoError(f"--panoramas can have no effect: only glass and faint take them, not {recipe}.")
        self.recipe, self.size = recipe, size
        files = [one for one in expanded(panoramas).rglob("*") if one.suffix.lower() == ".hdr"] if panoramas else []
        if panoramas and not files:
            raise FumoError(f"{panoramas} holds no panoramas (.hdr).")
        # By their hashes, so that their names and their order do not matter.
        self.panoramas = dict(sorted((content_hash(read_bytes(file)), file) for file in files))
        photo_bytes = 3 * 1.6 * (size / _SMALLEST_CROP) ** 2
        self.decode = functools.lru_cache(max(2, int(_CACHE_BYTES / photo_bytes)))(self._decode)
        self._panorama = functools.lru_cache(128)(self._read_panorama)
        for file in files:  # So that none can stop the work later.
            self._panorama(file)

    def blend(self, scene: np.ndarray | None, other: np.ndarray, rng: Generator) -> Layers:
        """From two decoded photos. Without a `scene`, a view of a panorama is that."""
        behind = self._view(rng) if scene is None else self._crop(scene, rng)
        before = self._view(rng) if self.panoramas and rng.random() < _PANORAMA_SHARE else self._crop(other, rng)
        return RECIPES[self.recipe](behind, before, rng)

    def _decode(self, photo: Photo) -> np.ndarray:
        needed = min(*photo.shape, round(self.size / _SMALLEST_CROP))
        return read_image(photo.path, photo.hash, fit_short_side(photo.shape, needed))

    def _crop(self, photo: np.ndarray, rng: Generator) -> np.ndarray:
        short = min(photo.shape[:2])
        # No smaller than the output where the photo allows, as enlarging would blur the target.
        side = int(rng.integers(min(short, max(self.size, round(_SMALLEST_CROP * short))), short + 1))
        top, left = (rng.integers(length - side + 1) for length in photo.shape[:2])
        crop = resize(photo[top : top + side, left : left + side], (self.size, self.size))
        return cv2.flip(crop, 1) if rng.random() < 0.5 else np.ascontiguousarray(crop)

    def _read_panorama(self, file: Path) -> np.ndarray:
        data = np.frombuffer(read_bytes(file), np.uint8)
        light = cv2.imdecode(data, cv2.IMREAD_UNCHANGED) if data.size else None
        if light is None or light.dtype != np.float32 or light.shape[1:] != (2 * len(light), 3):
            raise FumoError(f"{file} is not a Radiance panorama, twice as wide as it is high.")
        height = min(len(light), 4 * self.size)
        return np.ascontiguousarray(resize(light, (height, 2 * height))[..., ::-1])

    def _view(self, rng: Generator) -> np.ndarray:
        """(size, size, 3) float32 linear light, as a roughly level camera sees it."""
        panorama = self._panorama(list(self.panoramas.values())[rng.integers(len(self.panoramas))])
        turn, tilt, half_view = rng.random(), rng.normal(0, 0.2), rng.uniform(0.55, 1.2)
        x, y = np.meshgrid(*[np.linspace(-half_view, half_view, self.size, dtype=np.float32)] * 2)
        y, z = (
            y * np.float32(np.cos(tilt)) - np.float32(np.sin(tilt)),
            y * np.float32(np.sin(tilt)) + np.float32(np.cos(tilt)),
        )
        across = (np.arctan2(x * rng.choice([-1, 1]).item(), z) / (2 * np.pi) + turn) % 1 * panorama.shape[1]
        down = (np.arctan2(y, np.hypot(x, z)) / np.pi + 0.5) * (len(panorama) - 1)
        return cv2.remap(panorama, across, down, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)
