"""The bytes of a part's Zarr array, which is one shard that is cut along its first axis only.

The Zarr library reads and writes the same bytes, at several times the cost: it copies each chunk for every codec, and
reads the shard's index anew for every image.
"""

import functools
import itertools
import json
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import google_crc32c
import numpy as np
import zstandard

from ..runtime.files import write_whole
from .location import read_range

_CHUNK_BYTES = 2**17  # Smaller images share a chunk, as each has its overhead.
_RUN, _BLOCK = 128, 2**20  # In bytes. A block stays in the processor's cache while its runs are added up.
_INDEX_ENTRY, _INDEX_CHECKSUM = 16, 4  # In bytes, at the end of a shard.
# A photo's noise has no repeats to search for, and the smooth maps have many.
_FOR_PHOTOS = zstandard.ZstdCompressionParameters.from_level(1, hash_log=6)
_FOR_MAPS = zstandard.ZstdCompressionParameters.from_level(3, hash_log=12, chain_log=12, min_match=7)

warnings.filterwarnings("ignore", "Numcodecs codecs are not in the Zarr version 3 specification")


class _Shard(NamedTuple):
    file: str
    chunk_shape: list[int]
    dtype: np.dtype
    has_differences: bool
    spans: list[list[int]]  # Each chunk's offset and length.


def write_entries(array: Path, entries: Sequence[np.ndarray], are_photos: bool) -> None:
    """Create an array of (H, W) or (H, W, C) entries of one type, each in the top left of the largest one's room."""
    import zarr  # Slow to import, and only writing needs it.
    from zarr.codecs import TransposeCodec, ZstdCodec
    from zarr.codecs.numcodecs import Delta

    shape, dtype = np.max([entry.shape for entry in entries], axis=0).tolist(), entries[0].dtype
    together = min(len(entries), max(1, _CHUNK_BYTES // (math.prod(shape) * dtype.itemsize)))
    # Neighbours in a row of one channel are alike, so their differences take a third less room.
    has_differences = dtype == np.uint8
    planar = [TransposeCodec(order=(0, 3, 1, 2))] if len(shape) == 3 else []
    zarr.create_array(
        str(array),
        shape=(len(entries), *shape),
        dtype=dtype,
        chunks=(together, *shape),
        shards=(len(entries) + -len(entries) % together, *shape),
        filters=[*planar, Delta(dtype="u1")] if has_differences else [],
        compressors=ZstdCodec(level=1),
        chunk_key_encoding={"name": "default", "separator": "."},
    )
    arrange = _differences if has_differences else _padded
    chunks = (
        arrange(entries[start : start + together], [together, *shape]) for start in range(0, len(entries), together)
    )
    compressor = zstandard.ZstdCompressor(compression_params=_FOR_PHOTOS if are_photos else _FOR_MAPS)
    compressed = (compressor.compress(chunk.data) for chunk in chunks)
    write_whole(array / _shard_name(1 + len(shape)), _with_index(compressed), durable=True)


def read_entry(array: str, place: int, window: tuple[slice, ...]) -> np.ndarray:
    """What `zarr.open_array(array)[place][window]` gives."""
    shard = _open(array)
    (number, place), shape = divmod(place, shard.chunk_shape[0]), shard.chunk_shape[1:]
    chunk = np.empty((shard.chunk_shape[0], math.prod(shape)), shard.dtype)
    compressed = read_range(shard.file, *shard.spans[number])
    if zstandard.ZstdDecompressor().stream_reader(compressed).readinto(chunk.data) != chunk.nbytes:
        raise ValueError("a chunk is cut short")
    if not shard.has_differences:
        return np.array(chunk[place].reshape(shape)[window], order="C", copy=len(chunk) > 1 or None)
    _add_up(chunk[place], chunk[:place].sum(dtype=np.uint8))
    planes = [plane[window] for plane in chunk[place].reshape(-1, shape[0], shape[1])]
    return cv2.merge(planes).reshape(*planes[0].shape, *shape[2:])


def _shard_name(dimensions: int) -> str:
    return "c" + ".0" * dimensions


def _padded(entries: Sequence[np.ndarray], shape: list[int]) -> np.ndarray:
    chunk = np.zeros(shape, entries[0].dtype.newbyteorder("<"))
    for room, entry in zip(chunk, entries, strict=False):
        room[: entry.shape[0], : entry.shape[1]] = entry
    return chunk


def _differences(entries: Sequence[np.ndarray], shape: list[int]) -> np.ndarray:
    """What the array's filters make of a chunk of uint8 entries."""
    planes = [plane for entry in entries for plane in cv2.split(entry)]
    values = _padded(planes, [shape[0] * math.prod(shape[3:]), *shape[1:3]]).ravel()
    differences = np.empty_like(values)
    differences[0] = values[0]
    np.subtract(values[1:], values[:-1], out=differences[1:])
    return differences


def _with_index(chunks: Iterable[bytes]) -> Iterator[bytes]:
    spans, offset = [], 0
    for chunk in chunks:
        yield chunk
        spans.append((offset, len(chunk)))
        offset += len(chunk)
    yield _with_checksum(np.array(spans, "<u8").tobytes())


def _with_checksum(index: bytes) -> bytes:
    return index + google_crc32c.value(index).to_bytes(_INDEX_CHECKSUM, "little")


@functools.lru_cache(maxsize=8192)
def _open(array: str) -> _Shard:
    metadata = json.loads(read_range(f"{array}/zarr.json"))
    sharding, file = metadata["codecs"][0]["configuration"], f"{array}/{_shard_name(len(metadata['shape']))}"
    length = _INDEX_ENTRY * math.ceil(metadata["shape"][0] / sharding["chunk_shape"][0])
    index = read_range(file, -length - _INDEX_CHECKSUM)
    if index != _with_checksum(index[:length]):
        raise ValueError("its index is damaged")
    spans = np.frombuffer(index[:length], "<u8").reshape(-1, 2).tolist()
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
