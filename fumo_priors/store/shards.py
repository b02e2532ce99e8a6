"""One image out of a part's Zarr array, by a single ranged read.

Going through the Zarr library would read the shard's index anew each time, and cost a millisecond under the GIL.
"""

import functools
import itertools
import json
import math
from typing import NamedTuple

import cv2
import numpy as np

from .location import read_range

_RUN, _BLOCK = 128, 2**20  # In bytes. A block stays in the processor's cache while its runs are added up.
_INDEX_ENTRY, _INDEX_CHECKSUM = 16, 4  # In bytes, at the end of a shard.


class _Shard(NamedTuple):
    file: str
    chunk_shape: list[int]
    dtype: np.dtype
    has_differences: bool
    spans: list[list[int]]  # Each chunk's offset and length.


def read_entry(array: str, place: int, window: tuple[slice, ...]) -> np.ndarray:
    """What `zarr.open_array(array)[place][window]` gives."""
    from numcodecs import zstd

    shard = _open(array)
    (number, place), shape = divmod(place, shard.chunk_shape[0]), shard.chunk_shape[1:]
    chunk = np.empty((shard.chunk_shape[0], math.prod(shape)), shard.dtype)
    zstd.decompress(read_range(shard.file, *shard.spans[number]), chunk)
    if not shard.has_differences:
        return np.array(chunk[place].reshape(shape)[window], order="C", copy=len(chunk) > 1 or None)
    _add_up(chunk[place], chunk[:place].sum(dtype=np.uint8))
    planes = [plane[window] for plane in chunk[place].reshape(-1, shape[0], shape[1])]
    return cv2.merge(planes).reshape(*planes[0].shape, *shape[2:])


def take_differences(data: np.ndarray, together: int) -> np.ndarray:
    """What the array's filters make of chunks of `together` uint8 images, in the shape of `data`.

    It overwrites `data` if that is planar in memory, since fresh memory for a whole part costs more than the work.
    """
    planes, length = (np.moveaxis(data, 3, 1) if data.ndim == 4 else data).ravel(), together * data[0].size
    for start in range(0, len(planes), length):
        chunk = planes[start : start + length]
        chunk[1:] = np.diff(chunk)
    return planes.reshape(data.shape)


@functools.lru_cache(maxsize=8192)
def _open(array: str) -> _Shard:
    metadata = json.loads(read_range(f"{array}/zarr.json"))
    sharding, file = metadata["codecs"][0]["configuration"], f"{array}/c{'.0' * len(metadata['shape'])}"
    length = _INDEX_ENTRY * math.ceil(metadata["shape"][0] / sharding["chunk_shape"][0])
    spans = np.frombuffer(read_range(file, -length - _INDEX_CHECKSUM, length), "<u8").reshape(-1, 2).tolist()
    starts, lengths = zip(*sorted(spans), strict=True)
    if [*starts] != [0, *itertools.accumulate(lengths[:-1])] or lengths[-1] > 16 * math.prod(
        sharding["chunk_shape"]
    ) + 1024:
        raise ValueError("its index is damaged")
    has_differences = any(codec["name"] == "numcodecs.delta" for codec in sharding["codecs"])
    return _Shard(file, sharding["chunk_shape"], np.dtype(metadata["data_type"]), has_differences, spans)


def _add_up(values: np.ndarray, start: np.uint8) -> None:
    """`start + np.cumsum` in uint8 and in place, ten times as fast: many runs are added up side by side."""
    whole = len(values) - len(values) % _RUN
    for first in range(0, whole, _BLOCK):
        runs = values[first : min(first + _BLOCK, whole)].reshape(-1, _RUN)
        lanes = cv2.transpose(runs)
        totals = lanes.sum(axis=0, dtype=np.uint8)
        lanes[0] += np.cumsum(totals, dtype=np.uint8) - totals + start
        for previous, lane in itertools.pairwise(lanes):
            lane += previous
        start = cv2.transpose(lanes, runs)[-1, -1]
    values[whole:] = np.cumsum(values[whole:], dtype=np.uint8) + start
