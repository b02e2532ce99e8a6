"""Streaming examples from stores. Example i follows from the seed and i alone, so there is no state to save."""

import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fumo_priors.errors import FumoError
from fumo_priors.patches import Shape
from fumo_priors.progress import counted
from fumo_priors.settings import fingerprint
from fumo_priors.store.reader import Sample, Store, open_store

from .augment import Augmentation, Example
from .settings import DataSettings

# By name: (B, C, H, W) images in channels-last memory, (B,) scalars, or lists where shapes differ.
Batch = dict[str, Any]
_IMAGES = ("mixed", "target", "reflection", "intensity", "residual")
_DEFAULT_CROP = 128
_MOST_CHANNELS = 10  # A pair, and its priors.


def open_complete(path: str | Path, paired: bool) -> Store:
    store = open_store(path)
    if (missing := len(store.contents.catalog.samples) - len(store)) or not store.ids:
        raise FumoError(
            f"{path} is incomplete: {counted(missing, 'sample')} failed or pending (see `fumo inspect`). Finish "
            "`fumo precompute`, or take the failed files out of its source and run it again."
        )
    if paired and (unpaired := [row.id for row in store.contents.complete if not row.target]):
        raise FumoError(f"{path} has {counted(len(unpaired), 'sample')} without a target, such as {unpaired[0]}.")
    return store


def require_same_priors(stores: Sequence[Store]) -> None:
    first = stores[0]
    for other in stores[1:]:
        if other.scorer_fingerprint != first.scorer_fingerprint:
            raise FumoError(
                f"{first.path} and {other.path} are from different scorers: {first.scorer.model} "
                f"({first.scorer_fingerprint}) and {other.scorer.model} ({other.scorer_fingerprint})."
            )
        if names := [n for n in first.maps.__struct_fields__ if getattr(first.maps, n) != getattr(other.maps, n)]:
            raise FumoError(
                f"{first.path} and {other.path} differ in {', '.join(names)}. Run `fumo precompute` on one with "
                "the other's settings, which repeats no scoring."
            )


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


def _shapes(store: Store) -> set[Shape]:
    return {store.contents.maps[row.key].row.shape for row in store.contents.complete}


def describe_store(store: Store) -> dict[str, Any]:
    samples = fingerprint([(row.key, row.reflection) for row in store.contents.complete])
    return {"scorer": store.scorer_fingerprint, "maps": store.maps_fingerprint, "samples": samples, "count": len(store)}


def store_shares(sizes: Sequence[int], weights: Sequence[float]) -> np.ndarray:
    if weights and (len(weights) != len(sizes) or not sum(weights)):
        raise FumoError(f"--weights needs one weight for each of the {len(sizes)} stores, and not all zero.")
    return np.array(weights or sizes) / sum(weights or sizes)


def read_images(sample: Sample, with_priors: bool) -> Example:
    """The pair as uint8, with `lowpass` and `intensity`, or else with `reflection` if it has one."""
    assert sample.target is not None
    pair = {"mixed": sample.stored("mixed"), "target": sample.target}
    if with_priors:
        return pair | {"lowpass": sample.stored("lowpass"), "intensity": sample.stored("intensity")}
    return pair if sample.reflection is None else pair | {"reflection": sample.reflection}


class Crops:
    """An endless sequence of augmented crops from a mix of stores."""

    def __init__(self, stores: Sequence[Store], settings: DataSettings, seed: int, with_priors: bool) -> None:
        self.stores, self.settings, self.seed = stores, settings, seed
        self.shares = store_shares([len(store) for store in stores], settings.weights)
        shapes = {store.path: _shapes(store) for store in stores}
        self.crop = choose_crop(shapes, settings)
        largest = _MOST_CHANNELS * max(math.prod(shape) for sizes in shapes.values() for shape in sizes)
        self._read = functools.lru_cache(int(settings.cache_gb * 1e9 / largest))(
            lambda store, sample_id: read_images(stores[store][sample_id], with_priors)
        )

    def __call__(self, index: int) -> Example:
        rng = np.random.default_rng([self.seed, index])
        images = self._draw(rng)
        example = Augmentation.draw(images["mixed"].shape[:2], self.crop, self.settings, rng).apply(images)
        return example | {"seed": np.array(rng.integers(2**62))}  # For the noise that an objective draws.

    def _draw(self, rng: np.random.Generator) -> Example:
        store = int(rng.choice(len(self.stores), p=self.shares))
        ids = self.stores[store].ids
        return self._read(store, ids[rng.integers(len(ids))])


def batches(
    example: Callable[[int], Example], indices: Iterable[range], threads: int, device: torch.device
) -> Generator[Batch]:
    """One batch for each range. Threads suffice, as decompressing and filtering release the GIL."""

    def load(batch_indices: range) -> Batch:
        batch = collate([example(index) for index in batch_indices])
        return _map_tensors(batch, torch.Tensor.pin_memory) if device.type == "cuda" else batch

    remaining = iter(indices)
    with ThreadPoolExecutor(threads, "loader") as pool:
        ahead: deque[Future[Batch]] = deque(pool.submit(load, one) for one in itertools.islice(remaining, 2 * threads))
        while ahead:
            ahead.extend(pool.submit(load, one) for one in itertools.islice(remaining, 1))
            yield _map_tensors(ahead.popleft().result(), lambda tensor: tensor.to(device, non_blocking=True))


def collate(examples: list[Example]) -> Batch:
    batch: Batch = {}
    for name in examples[0]:
        arrays = [example[name] for example in examples]
        if len({array.shape for array in arrays}) > 1:
            batch[name] = [torch.from_numpy(array) for array in arrays]
        else:
            stacked = torch.from_numpy(np.stack(arrays) if len(arrays) > 1 else arrays[0][None])
            batch[name] = stacked.permute(0, 3, 1, 2) if name in _IMAGES else stacked
    return batch


def _map_tensors(batch: Batch, change: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
    return {name: list(map(change, one)) if isinstance(one, list) else change(one) for name, one in batch.items()}
