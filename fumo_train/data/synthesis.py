"""`synthesize`: training pairs from ordinary photos."""

import itertools
import json
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fumo_priors import FumoError
from fumo_priors.interface import (
    BadInput,
    claim_folder,
    encode,
    fingerprint,
    local_output,
    progress_bar,
    thread_count,
    write_whole,
)
from fumo_priors.interface.datasets import (
    SYNTHESIS_MANIFEST,
    SYNTHESIS_RECORD,
    Entry,
    Photo,
    Source,
    list_photos,
    manifest_bytes,
    origin_mark,
    read_manifest,
)

from .blender import Blender

_FOLDERS = ("blended", "transmission_layer", "reflection_layer")
_MOST_PAIRS = 1_000_000


@dataclass
class SynthesisResult:
    manifest: Path
    count: int
    made: int  # By this run.
    failures: dict[str, str]  # Photos that could not be used, and why.


def synthesize(
    photos: Source,
    output: str | Path,
    count: int,
    *,
    seed: int = 0,
    recipe: str = "varied",
    size: int = 512,
    workers: int | None = None,
    panoramas: str | Path | None = None,
) -> SynthesisResult:
    """Write `count` square mixed, target and reflection images of side `size`, and their manifest.

    Pair i depends only on the photos, the recipe, the size, the seed and i. So any number of workers gives
    the same files, and a rerun, also with a larger count, makes only the missing ones.
    """
    if not 1 <= count <= _MOST_PAIRS or seed < 0 or not 16 <= size <= 4096:
        raise FumoError(f"--count must be from 1 to {_MOST_PAIRS:,}, --seed at least 0, and --size from 16 to 4096.")
    blender = Blender(recipe, size, panoramas)
    folder, threads = local_output(output), thread_count(workers)
    listed, failures = list_photos(photos, folder, clean=True)
    distinct = dict(sorted({photo.hash: photo for photo in listed if photo.hash}.items()))
    if len(distinct) < 2:
        raise FumoError(f"A blend takes two different photos, and {photos} has {len(distinct)} that can be read.")
    settings = {
        "format": 1,
        "recipe": recipe,
        "seed": seed,
        "size": size,
        "photos": fingerprint([*distinct, *blender.panoramas]),
    }
    maker = _Maker(list(distinct.values()), blender, folder, claim_folder(folder, SYNTHESIS_RECORD, settings))

    maker.recall(folder / SYNTHESIS_MANIFEST)
    present = set.intersection(*({file.name for file in (folder / name).glob("*.png")} for name in _FOLDERS))
    missing = [index for index in range(count) if f"{index:06}.png" not in present]
    with ThreadPoolExecutor(threads) as pool:
        made = (pool.map(maker.make, missing[start : start + 1000]) for start in range(0, len(missing), 1000))
        list(progress_bar("Synthesising", len(missing), "pair", itertools.chain.from_iterable(made)))
    write_whole(folder / SYNTHESIS_MANIFEST, manifest_bytes(map(maker.entry, range(count)), folder))
    failures |= {one.id: maker.undecodable[key] for key, one in distinct.items() if key in maker.undecodable}
    return SynthesisResult(folder / SYNTHESIS_MANIFEST, count, len(missing), failures)


class _Maker:
    def __init__(self, photos: list[Photo], blender: Blender, folder: Path, record: dict[str, Any]) -> None:
        self.blender, self.folder, self.record, self.seed = blender, folder, record, record["seed"]
        self.photos = [photos[index] for index in np.random.default_rng(self.seed).permutation(len(photos))]
        # Kept in the record, so that a rerun knows each pair's scene without decoding anything.
        self.undecodable: dict[str, str] = record.setdefault("undecodable", {})
        self._marks: dict[str, str] = {}  # By hash, what a pair's `cut_from` says of each photo.
        self._lock = threading.Lock()

    def files(self, index: int) -> list[Path]:
        return [self.folder / name / f"{index:06}.png" for name in _FOLDERS]

    def entry(self, index: int) -> Entry:
        mixed, target, reflection = map(str, self.files(index))
        if self.photos[next(self._usable_from(index))].hash not in self._marks:
            self._first_decodable(index)
        scene = self.photos[next(self._usable_from(index))]
        name, mark = f"{_FOLDERS[0]}/{index:06}.png", self._marks[scene.hash]
        return Entry(name, mixed, target, reflection, group=scene.id, cut_from=mark)

    def recall(self, manifest: Path) -> None:
        """Take from an earlier run's manifest what would need decoding again. Refuse if it has been edited."""
        for index, entry in enumerate(read_manifest(manifest).entries if manifest.exists() else []):
            if [entry.mixed, entry.target, entry.reflection] != list(map(str, self.files(index))):
                raise FumoError(f"{manifest} has been edited, and would be written anew. Give it another name first.")
            if entry.cut_from:
                self._marks[entry.cut_from.partition(":")[0]] = entry.cut_from

    def make(self, index: int) -> None:
        rng = np.random.default_rng([self.seed, index])
        # Photos take turns as the scene, so that each is used equally often.
        place, scene = self._first_decodable(index)
        _, other = self._first_decodable(place + int(rng.integers(1, len(self.photos))), besides=place)
        layers = self.blender.blend(scene, other, rng)
        for file, layer in zip(self.files(index), layers, strict=True):
            write_whole(file, encode(layer))

    def _usable_from(self, start: int) -> Iterator[int]:
        places = (place % len(self.photos) for place in range(start, start + len(self.photos)))
        return (place for place in places if self.photos[place].hash not in self.undecodable)

    def _first_decodable(self, start: int, besides: int | None = None) -> tuple[int, np.ndarray]:
        for place in self._usable_from(start):
            try:
                if place != besides:
                    return place, self._load(place)
            except BadInput as error:
                with self._lock:
                    photo = self.photos[place]  # The record goes with the pairs, so it gives no path away.
                    self.undecodable[photo.hash] = str(error).replace(photo.path, photo.id)
                    write_whole(self.folder / SYNTHESIS_RECORD, json.dumps(self.record, indent=2).encode())
        raise FumoError(f"Fewer than two photos can be decoded: {'; '.join(self.undecodable.values())}")

    def _load(self, place: int) -> np.ndarray:
        image = self.blender.decode(photo := self.photos[place])
        if photo.hash not in self._marks:
            self._marks[photo.hash] = origin_mark(photo.hash, image)
        return image
