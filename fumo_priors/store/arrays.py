"""Writing and reading a part's Zarr arrays. Every read is checked, as Zarr reads a lost chunk as zeros."""

import functools
import os
import time
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from ..errors import DamagedStore, FumoError
from ..priors.evidence import Evidence
from ..priors.patches import grid_shape
from ..runtime.files import flush_to_disk, is_remote
from ..settings import Shape
from .contents import REPAIR
from .location import files_below
from .records import EvidenceIndex, EvidenceRow, LayerRow, MapRow, Marker, write_record
from .snapshot import Located, locate_evidence

if TYPE_CHECKING:
    import zarr  # Slow to import, and listing, a finished job and `open_store` need none of it.


# Zarr spends as long on handling a chunk as on compressing this much, so smaller images share one.
_CHUNK_BYTES = 2**17


def checksum(array: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).data) >> 11  # Exact in any JSON reader.


def write_part(parent: Path, writer: str, arrays: dict[str, np.ndarray], index: object) -> Path:
    """Commit a new part. Each array is one shard, cut into chunks along its first axis only."""
    import zarr
    from zarr.codecs import ZstdCodec

    part = parent / f"{time.time_ns():x}_{uuid.uuid4().hex[:6]}_{writer}"
    for name, data in arrays.items():
        if not len(data):
            continue
        together = min(len(data), max(1, _CHUNK_BYTES // data[0].nbytes))
        zarr.create_array(
            str(part / name),
            shape=data.shape,
            dtype=data.dtype,
            chunks=(together, *data.shape[1:]),
            shards=(len(data) + -len(data) % together, *data.shape[1:]),
            compressors=ZstdCodec(level=1),
            chunk_key_encoding={"name": "default", "separator": "."},
            config={"write_empty_chunks": True},  # Spares comparing every pixel with the fill value.
        )[...] = data
    sizes = {name: file.size for name, file in files_below(part).items()}
    if len(sizes) != 2 * sum(len(data) > 0 for data in arrays.values()):
        raise FumoError(f"{part} was removed while it was being written. Run again to continue.")
    if not is_remote(part):
        for name in sizes:
            flush_to_disk(part / name)
    write_record(part, Marker(sizes, index))
    return part


def write_evidence(parent: Path, writer: str, evidence: dict[str, Evidence]) -> list[Located[EvidenceRow]]:
    """Commit the evidence of some photos, by their hashes, whether whole or not."""
    rows, start = [], 0
    for mixed, photo in evidence.items():
        rows.append(EvidenceRow(mixed, photo.shape, photo.patch, start, photo.queries_left, photo.box_query))
        start += photo.unscored.size
    logits = np.concatenate([photo.logits.reshape(-1, photo.logits.shape[-1]) for photo in evidence.values()])
    index = EvidenceIndex(checksum(logits), rows)
    return locate_evidence(write_part(parent, writer, {"logits": logits[None]}, index), index)


def read_evidence(located: Located[EvidenceRow]) -> Evidence:
    row = located.row
    rows, columns = grid_shape(row.shape, row.patch)
    logits = _logits(located.part, located.place)[row.start : row.start + rows * columns]
    return Evidence(row.shape, row.patch, logits.reshape(rows, columns, -1).copy(), row.box_query)


def read_map(located: Located[MapRow], name: str) -> np.ndarray:
    """`mixed` or `lowpass` as (H, W, 3) uint8, or `intensity` as (H, W) uint8."""
    return _read_image(located, name, located.row.shape, located.row.checksums[name])


def read_layer(located: Located[LayerRow]) -> np.ndarray:
    """(H, W, 3) uint8."""
    return _read_image(located, "layers", located.row.shape, located.row.checksum)


def read_logits(part: str, expected: int) -> np.ndarray:
    """(patches, 5) float32 of all the photos in a part."""
    return _read(part, "logits", (0,), expected)


_logits = functools.lru_cache(maxsize=16)(read_logits)


def _read_image(located: Located[Any], name: str, shape: Shape, expected: int) -> np.ndarray:
    return _read(located.part, name, (located.place, slice(shape[0]), slice(shape[1])), expected)


@functools.lru_cache(maxsize=1024)
def _open(part: str, name: str) -> "zarr.Array":
    import zarr

    return zarr.open_array(f"{part}/{name}", mode="r", zarr_format=3)


if hasattr(os, "register_at_fork"):  # An open array on object storage holds a client that a fork breaks.
    os.register_at_fork(after_in_child=_open.cache_clear)


def _read(part: str, name: str, selection: tuple[int | slice, ...], expected: int) -> np.ndarray:
    try:
        data = np.ascontiguousarray(_open(part, name)[selection])
    # Each codec rejects bad bytes in its own way. Other errors, such as a lost connection, are not damage.
    except (FileNotFoundError, ValueError, RuntimeError, LookupError, TypeError) as error:
        if isinstance(error, RuntimeError) and "zstd" not in str(error).lower():  # Such as a thread that cannot start.
            raise FumoError(f"Reading {part}/{name} failed ({error}). The store is unchanged; run again.") from error
        raise DamagedStore(f"{part}/{name} cannot be read ({error}). {REPAIR}") from error
    if checksum(data) != expected:
        raise DamagedStore(f"{part}/{name} is missing or has been altered. {REPAIR}")
    return data
