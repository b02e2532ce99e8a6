"""Pairs that the loader blends afresh from clean photos, a new one for each example."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from numpy.random import Generator

from fumo_priors import FumoError
from fumo_priors.interface import BadInput, counted, fingerprint, first_few, progress_bar, thread_count
from fumo_priors.interface.datasets import Photo, Shown, Source, list_photos, origin_mark

from .augment import Example
from .blender import Blender

_PANORAMA_SCENES = 0.3  # They have the skies, lamps and white walls that a model must learn to leave alone.


class FreshPairs:
    def __init__(self, sources: Source | Sequence[Source], panoramas: str | Path | None, run: Path) -> None:
        listed, failures = list_photos(sources, run, clean=True)
        _refuse(failures)
        self.photos = [photo for _, photo in sorted({photo.hash: photo for photo in listed}.items())]
        if len(self.photos) < 2:
            raise FumoError("A blend takes two different photos, and --clean has one.")
        self._panoramas = panoramas

    def open(self, recipe: str, side: int) -> None:
        """Decodes every photo once, so that none can stop the run on its second day."""
        self._blender = Blender(recipe, side, self._panoramas)

        def look(photo: Photo) -> Shown | BadInput:
            try:
                return Shown(photo.id, [], "", origin_mark(photo.hash, self._blender.decode(photo)))
            except BadInput as error:
                return error

        with ThreadPoolExecutor(thread_count()) as pool:
            looks = list(progress_bar("Reading", len(self.photos), over=pool.map(look, self.photos)))
        _refuse(
            {photo.id: str(one) for photo, one in zip(self.photos, looks, strict=True) if isinstance(one, BadInput)}
        )
        self.shown = [one for one in looks if isinstance(one, Shown)]

    def draw(self, rng: Generator) -> Example:
        scene, other = (self._blender.decode(self.photos[n]) for n in rng.choice(len(self.photos), 2, replace=False))
        from_panorama = self._blender.panoramas and rng.random() < _PANORAMA_SCENES
        layers = self._blender.blend(None if from_panorama else scene, other, rng)
        return dict(zip(("mixed", "target", "reflection"), layers, strict=True))

    def describe(self) -> dict[str, Any]:
        """As a run records a store."""
        samples = fingerprint([photo.hash for photo in self.photos], list(self._blender.panoramas))
        return {"name": "clean photos", "scorer": "", "maps": "", "samples": samples, "count": len(self.photos)}


def _refuse(failures: dict[str, str]) -> None:
    if lines := [f"{name}: {cause}" for name, cause in failures.items()]:
        raise FumoError(f"{counted(len(lines), 'photo')} of --clean cannot be used. Take them out:\n{first_few(lines)}")
