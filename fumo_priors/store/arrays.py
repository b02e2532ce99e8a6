"""Writing and reading a part's Zarr arrays. Every read is checked against its checksum."""

import functools
import time
import uuid
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
import xxhash

from ..errors import DamagedStore, FumoError
from ..priors.evidence import Evidence
from ..priors.patches import grid_shape
from ..runtime.files import flush_to_disk, is_remote
from .contents import REPAIR
from .location import files_below
from .records import ArrayIndex, EvidenceIndex, EvidenceRow, Marker, Statistics, write_record
from .shards import read_entry, take_differences
from .shelf import Stored
from .snapshot import Located, locate_evidence

if TYPE_CHECKING:
    import zarr  # Slow to import, and only writing needs it.


# Zarr spends as long on handling a chunk as on compressing this much, so smaller images share one.
_CHUNK_BYTES = 2**17
_CONFIG: Any = {"write_empty_chunks": True}  # Which also spares comparing every pixel with the fill value.

warnings.filterwarnings("ignore", "Numcodecs codecs are not in the Zarr version 3 specification")


def checksum(array: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).data) >> 11  # Exact in any JSON reader.


def write_part(parent: Path, writer: str, name: str, data: np.ndarray, index: object) -> Path:
    """Commit a new part, which may overwrite `data`. Its array is one shard, cut along its first axis only."""
    import zarr
    from zarr.codecs import TransposeCodec, ZstdCodec
    from zarr.codecs.numcodecs import Delta

    part = parent / f"{time.time_ns():x}_{uuid.uuid4().hex[:6]}_{writer}"
    together = min(len(data), max(1, _CHUNK_BYTES // data[0].nbytes))
    # Neighbours in a row of one channel are alike, so their differences take a third less room.
    planar = [TransposeCodec(order=(0, 3, 1, 2))] if data.ndim == 4 else []
    array = zarr.create_array(
        str(part / name),
        shape=data.shape,
        dtype=data.dtype,
        chunks=(together, *data.shape[1:]),
        shards=(len(data) + -len(data) % together, *data.shape[1:]),
        filters=[*planar, Delta(dtype="u1")] if data.dtype == np.uint8 else [],
        compressors=ZstdCodec(level=1),
        chunk_key_encoding={"name": "default", "separator": "."},
        config=_CONFIG,
    )
    _unfiltered(array)[...] = take_differences(data, together) if array.filters else data
    sizes = {name: file.size for name, file in files_below(part).items()}
    if len(sizes) != 2:
        raise FumoError(f"{part} was removed while it was being written. Run again to continue.")
    if not is_remote(part):
        for name in sizes:
            flush_to_disk(part / name)
    write_record(part, Marker(sizes, index))
    return part


def write_images(folder: Path, writer: str, images: dict[str, np.ndarray], statistics: list[Statistics]) -> None:
    """Commit (H, W) or (H, W, C) images by their keys, in a part for each type among them. Empties `images`."""
    while images:
        like = next(iter(images.values()))
        keys = [key for key, image in images.items() if (image.dtype, image.shape[2:]) == (like.dtype, like.shape[2:])]
        index = ArrayIndex(keys, [images[key].shape[:2] for key in keys], statistics=statistics)
        shape = (len(keys), *np.max(index.shapes, axis=0), *like.shape[2:])
        is_planar = like.dtype == np.uint8 and like.ndim == 3
        # In the order of the stored bytes, as NumPy would be slow to reorder them.
        data = np.zeros((shape[0], shape[3], *shape[1:3]) if is_planar else shape, like.dtype)
        for place, key in enumerate(keys):
            height, width = (image := images.pop(key)).shape[:2]
            index.checksums.append(checksum(image))
            if is_planar:
                for plane, channel in zip(data[place], cv2.split(image), strict=True):
                    plane[:height, :width] = channel
            else:
                data[place, :height, :width] = image
        write_part(folder, writer, folder.parent.name, data.transpose(0, 2, 3, 1) if is_planar else data, index)


def write_evidence(parent: Path, writer: str, evidence: dict[str, Evidence]) -> list[Located]:
    """Commit the evidence of some photos, by their hashes, whether whole or not."""
    rows, start = [], 0
    for mixed, photo in evidence.items():
        rows.append(EvidenceRow(mixed, photo.shape, photo.patch, start, photo.queries_left, photo.box_query))
        start += photo.unscored.size
    logits = np.concatenate([photo.logits.reshape(-1, photo.logits.shape[-1]) for photo in evidence.values()])
    index = EvidenceIndex(checksum(logits), rows)
    return locate_evidence(write_part(parent, writer, "logits", logits[None], index), index)


def read_evidence(located: Located) -> Evidence:
    row = located.row
    rows, columns = grid_shape(row.shape, row.patch)
    logits = _logits(located.part, located.checksum)[row.start : row.start + rows * columns]
    return Evidence(row.shape, row.patch, logits.reshape(rows, columns, -1).copy(), row.box_query)


def read_stored(stored: Stored) -> np.ndarray:
    """One (H, W) or (H, W, C) image."""
    return _read(stored.array, stored.place, (slice(stored.shape[0]), slice(stored.shape[1])), stored.checksum)


def read_logits(part: str, expected: int) -> np.ndarray:
    """(patches, 5) float32 of all the photos in a part."""
    return _read(f"{part}/logits", 0, (), expected)


_logits = functools.lru_cache(maxsize=16)(read_logits)


def _unfiltered(array: "zarr.Array") -> "zarr.Array":
    """The same chunks, as the bytes that zstd sees. Zarr's own filters are several times slower than ours."""
    import zarr

    if not array.filters:
        return array
    metadata: Any = array.metadata.to_dict()
    sharding = metadata["codecs"][0]["configuration"]
    sharding["codecs"] = sharding["codecs"][len(array.filters) :]
    return zarr.Array(zarr.AsyncArray(metadata, array.store_path, _CONFIG))


def _read(path: str, place: int, window: tuple[slice, ...], expected: int) -> np.ndarray:
    try:
        data = read_entry(path, place, window)
    # Each step rejects bad bytes in its own way. Other errors, such as a lost connection, are not damage.
    except (FileNotFoundError, ValueError, RuntimeError, LookupError, TypeError) as error:
        if isinstance(error, RuntimeError) and "zstd" not in str(error).lower():  # Such as a thread that cannot start.
            raise FumoError(f"Reading {path} failed ({error}). The store is unchanged; run again.") from error
        raise DamagedStore(f"{path} cannot be read ({error}). {REPAIR}") from error
    if checksum(data) != expected:
        raise DamagedStore(f"{path} is missing or has been altered. {REPAIR}")
    return data
