"""`synthesize`: training pairs from ordinary photos."""

import functools
import itertools
import json
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from fumo_priors.errors import BadInput, FumoError
from fumo_priors.files import claim_folder, local_output, write_whole
from fumo_priors.images import encode, fit_short_side, read_image, resize
from fumo_priors.manifest import Entry, Listing, manifest_bytes
from fumo_priors.progress import progress_bar
from fumo_priors.scan import scan
from fumo_priors.settings import fingerprint
from fumo_priors.sources import Source, read_source
from fumo_priors.store.records import SampleRow
from fumo_priors.threads import thread_count
from fumo_priors.tree import SYNTHESIS_MANIFEST, SYNTHESIS_RECORD

from .blends import RECIPES

_FOLDERS = ("blended", "transmission_layer", "reflection_layer")
_MOST_PAIRS = 1_000_000
_SMALLEST_CROP = 0.4  # Of the photo's short side.
_CACHE_BYTES = 1.5 * 2**30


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
) -> SynthesisResult:
    """Write `count` square mixed, target and reflection images of side `size`, and their manifest.

    Pair i depends only on the photos, the recipe, the size, the seed and i. So any number of workers gives
    the same files, and a rerun, also with a larger count, makes only the missing ones.
    """
    if recipe not in RECIPES:
        raise FumoError(f"--recipe takes {' or '.join(RECIPES)}, not {recipe!r}.")
    if not 1 <= count <= _MOST_PAIRS or seed < 0 or not 16 <= size <= 4096:
        raise FumoError(f"--count must be from 1 to {_MOST_PAIRS:,}, --seed at least 0, and --size from 16 to 4096.")
    folder, threads = local_output(output), thread_count(workers)
    rows, paths, failures = _list_photos(photos, folder)
    settings = {"format": 1, "recipe": recipe, "seed": seed, "size": size, "photos": fingerprint(sorted(paths))}
    maker = _Maker(rows, paths, folder, claim_folder(folder, SYNTHESIS_RECORD, settings))

    present = set.intersection(*({file.name for file in (folder / name).glob("*.png")} for name in _FOLDERS))
    missing = [index for index in range(count) if f"{index:06}.png" not in present]
    with ThreadPoolExecutor(threads) as pool:
        made = (pool.map(maker.make, missing[start : start + 1000]) for start in range(0, len(missing), 1000))
        list(progress_bar("Synthesising", len(missing), "pair", itertools.chain.from_iterable(made)))
    write_whole(folder / SYNTHESIS_MANIFEST, manifest_bytes(map(maker.entry, range(count)), folder))
    failures |= {row.id: maker.undecodable[row.mixed] for row in rows if row.mixed in maker.undecodable}
    return SynthesisResult(folder / SYNTHESIS_MANIFEST, count, len(missing), failures)


def _list_photos(source: Source, output: Path) -> tuple[list[SampleRow], dict[str, str], dict[str, str]]:
    """The distinct photos in order of their hashes, their paths by hash, and the failures."""
    listing = read_source(source, "training", skip=output)
    clean = [Entry(entry.id, entry.target or entry.mixed, problem=entry.problem) for entry in listing.entries]
    listed, files = scan([Listing(listing.origin, clean)], {}, with_priors=False)
    every = listed.get(listing.origin, [])
    failures = {row.id: row.problem for row in every if row.problem} | listing.unread
    rows = {row.mixed: row for row in every if not row.problem}
    if len(rows) < 2:
        raise FumoError(f"A blend takes two different photos, and {listing.origin} has {len(rows)} that can be read.")
    return [rows[key] for key in sorted(rows)], {file.hash: path for path, file in files.items()}, failures


class _Maker:
    def __init__(self, photos: list[SampleRow], paths: dict[str, str], folder: Path, record: dict[str, Any]) -> None:
        self.paths, self.folder, self.record = paths, folder, record
        self.seed, self.size = record["seed"], record["size"]
        self.photos = [photos[index] for index in np.random.default_rng(self.seed).permutation(len(photos))]
        # Kept in the record, so that a rerun knows each pair's scene without decoding anything.
        self.undecodable: dict[str, str] = record.setdefault("undecodable", {})
        self._lock = threading.Lock()
        photo_bytes = 3 * 1.6 * (self.size / _SMALLEST_CROP) ** 2
        self._load = functools.lru_cache(max(2, int(_CACHE_BYTES / photo_bytes)))(self._decode)

    def files(self, index: int) -> list[Path]:
        return [self.folder / name / f"{index:06}.png" for name in _FOLDERS]

    def entry(self, index: int) -> Entry:
        mixed, target, reflection = map(str, self.files(index))
        scene = self.photos[next(self._usable_from(index))]
        return Entry(f"{_FOLDERS[0]}/{index:06}.png", mixed, target, reflection, group=scene.id, cut_from=scene.mixed)

    def make(self, index: int) -> None:
        rng = np.random.default_rng([self.seed, index])
        # Photos take turns as the scene, so that each is used equally often.
        place, scene = self._first_decodable(index)
        _, other = self._first_decodable(place + int(rng.integers(1, len(self.photos))), besides=place)
        layers = RECIPES[self.record["recipe"]](self._crop(scene, rng), self._crop(other, rng), rng)
        for file, layer in zip(self.files(index), layers, strict=True):
            write_whole(file, encode(layer))

    def _usable_from(self, start: int) -> Iterator[int]:
        places = (place % len(self.photos) for place in range(start, start + len(self.photos)))
        return (place for place in places if self.photos[place].mixed not in self.undecodable)

    def _first_decodable(self, start: int, besides: int | None = None) -> tuple[int, np.ndarray]:
        for place in self._usable_from(start):
            try:
                if place != besides:
                    return place, self._load(place)
            except BadInput as error:
                with self._lock:
                    self.undecodable[self.photos[place].mixed] = str(error)
                    write_whole(self.folder / SYNTHESIS_RECORD, json.dumps(self.record, indent=2).encode())
        raise FumoError(f"Fewer than two photos can be decoded: {'; '.join(self.undecodable.values())}")

    def _decode(self, place: int) -> np.ndarray:
        photo = self.photos[place]
        needed = min(*photo.shape, round(self.size / _SMALLEST_CROP))
        return read_image(self.paths[photo.mixed], photo.mixed, fit_short_side(photo.shape, needed))

    def _crop(self, photo: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        short = min(photo.shape[:2])
        # No smaller than the output where the photo allows, as enlarging would blur the target.
        side = int(rng.integers(min(short, max(self.size, round(_SMALLEST_CROP * short))), short + 1))
        top, left = (rng.integers(length - side + 1) for length in photo.shape[:2])
        crop = resize(photo[top : top + side, left : left + side], (self.size, self.size))
        return cv2.flip(crop, 1) if rng.random() < 0.5 else np.ascontiguousarray(crop)
