"""Examples from stores. Example i follows from the seed and i alone, so there is no state to save."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from fumo_priors import FumoError, Sample, Store
from fumo_priors.interface import Shape

from ..settings import DataSettings
from .augment import Augmentation, Example
from .fresh import FreshPairs
from .stores import require_extra, store_shares

PRIORS = {"intensity", "residual"}
_DEFAULT_CROP = 128
_MOST_CHANNELS = 10  # A pair, and its priors or its reflection.


def choose_crop(shapes: dict[Path, set[Shape]], settings: DataSettings) -> int:
    """`shapes` has the sizes of each store's samples, by the store's path."""
    sides = {path: min(map(min, sizes)) for path, sizes in shapes.items()}
    path, side = min(sides.items(), key=lambda item: item[1])
    crop = settings.crop or max(16, min(_DEFAULT_CROP, side // 16 * 16))
    if crop > side:
        raise FumoError(
            f"The crop of {crop} is larger than {path}, whose short side is {side}. Lower `crop` under [data], or "
            f"run `fumo precompute` again with --size {crop}."
        )
    return crop


def extra_names(reads: Collection[str]) -> list[str]:
    """Those of the user's own maps, among what a method reads."""
    return [name for name in reads if name not in (*PRIORS, "reflection")]


def read_images(sample: Sample, reads: Collection[str]) -> Example:
    """The pair as uint8, with `lowpass` and `intensity` for the priors, and with `reflection` if it has one.

    Extra maps are as the store has them.
    """
    assert sample.target is not None
    images = {"mixed": sample.stored("mixed"), "target": sample.target}
    if PRIORS & set(reads):
        images |= {"lowpass": sample.stored("lowpass"), "intensity": sample.stored("intensity")}
    if "reflection" in reads and sample.reflection is not None:
        images["reflection"] = sample.reflection
    return images | {name: sample.stored_extra(name) for name in extra_names(reads)}


class Crops:
    """An endless sequence of augmented crops from a mix of stores. `reads` is as a method declares it."""

    def __init__(
        self,
        stores: Sequence[Store],
        settings: DataSettings,
        seed: int,
        reads: Collection[str],
        fresh: FreshPairs | None = None,
    ) -> None:
        if PRIORS & set(reads) and settings.short_sides:
            raise FumoError("`short_sides` would resize the cached residual, which is only right at the store's size.")
        if PRIORS & set(reads) and fresh:
            raise FumoError("This method reads priors, which pairs from --clean lack. Use `fumo synth` and a store.")
        if extra_names(reads) and fresh:
            raise FumoError("This method reads extra maps, which pairs from --clean lack. Train it from a store.")
        require_extra(stores, extra_names(reads))
        self.stores, self.settings, self.seed, self.reads, self.fresh = stores, settings, seed, reads, fresh
        self.shares = store_shares([len(store) for store in stores], settings.weights) if stores else None
        shapes = {store.path: store.shapes for store in stores}
        self.crop = choose_crop(shapes, settings) if stores else settings.crop or _DEFAULT_CROP
        if fresh:
            fresh.open(settings.recipe, self.crop)
        channels = _MOST_CHANNELS + 12 * len(extra_names(reads))
        largest = channels * max((math.prod(shape) for sizes in shapes.values() for shape in sizes), default=1)
        self._capacity = int(settings.cache_gb * 1e9 / largest)

    def __call__(self, index: int) -> Example:
        rng = np.random.default_rng([self.seed, index])
        if self.fresh and (not self.stores or rng.random() < self.settings.fresh_share):
            # They are blended at the crop's size, from crops of any scale.
            example = self._augmented(self.fresh.draw(rng), replace(self.settings, short_sides=None), rng)
        else:
            store = int(rng.choice(len(self.stores), p=self.shares))
            ids = self.stores[store].ids
            example = self.crop_of(store, ids[rng.integers(len(ids))], rng)
        return example | {"seed": np.array(rng.integers(2**62))}  # For the noise that a method draws.

    def __getstate__(self) -> dict[str, Any]:
        """Another process starts a cache of its own."""
        return {name: value for name, value in self.__dict__.items() if name != "_read"}

    def crop_of(self, store: int, sample_id: str, rng: np.random.Generator) -> Example:
        return self._augmented(self._read(store, sample_id), self.settings, rng)

    def _augmented(self, images: Example, settings: DataSettings, rng: np.random.Generator) -> Example:
        change = Augmentation.draw(images["mixed"].shape[:2], self.crop, settings, rng)
        return change.apply(images, "reflection" in self.reads, extra_names(self.reads))

    @functools.cached_property
    def _read(self) -> Callable[[int, str], Example]:
        stores, reads = self.stores, self.reads
        return functools.lru_cache(self._capacity)(lambda store, name: read_images(stores[store][name], reads))
