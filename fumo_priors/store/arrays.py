"""Writing and reading a part's Zarr arrays. Every read is checked against its checksum."""

import functools
import time
import uuid
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash
from zstandard import ZstdError

from ..errors import DamagedStore, FumoError
from ..priors.evidence import Evidence
from ..priors.patches import grid_shape
from ..runtime.files import flush_to_disk, is_remote
from .contents import REPAIR
from .location import files_below
from .records import RECORD_FILE, ArrayIndex, EvidenceIndex, EvidenceRow, Marker, Statistics, write_record
from .shards import read_entry, write_entries
from .shelf import Stored
from .snapshot import Located, locate_evidence


def checksum(array: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).data) >> 11  # Exact in any JSON reader.


def write_part(parent: Path, writer: str, name: str, entries: Sequence[np.ndarray], index: object) -> Path:
    """Commit a new part, whose one array has these entries."""
    part = parent / f"{time.time_ns():x}_{uuid.uuid4().hex[:6]}_{writer}"
    write_entries(part / name, entries, are_photos=name == "images")
    sizes = {name: file.size for name, file in files_below(part).items()}
    if len(sizes) != 2:
        raise FumoError(f"{part} was removed while it was being written. Run again to continue.")
    if not is_remote(part):
        flush_to_disk(part / name / RECORD_FILE)
    write_record(part, Marker(sizes, index))
    return part


def write_images(folder: Path, writer: str, images: dict[str, np.ndarray], statistics: list[Statistics]) -> None:
    """Commit (H, W) or (H, W, C) images by their keys, in a part for each type among them."""
    of_type: dict[tuple, dict[str, np.ndarray]] = defaultdict(dict)
    for key, image in images.items():
        of_type[image.dtype, image.shape[2:]][key] = image
    for alike in of_type.values():
        entries = list(alike.values())
        index = ArrayIndex(list(alike), [one.shape[:2] for one in entries], list(map(checksum, entries)), statistics)
        write_part(folder, writer, folder.parent.name, entries, index)


def write_evidence(parent: Path, writer: str, evidence: dict[str, Evidence]) -> list[Located]:
    """Commit the evidence of some photos, by their hashes, whether whole or not."""
    rows, start = [], 0
    for mixed, photo in evidence.items():
        rows.append(EvidenceRow(mixed, photo.shape, photo.patch, start, photo.queries_left, photo.box_query))
        start += photo.unscored.size
    logits = np.concatenate([photo.logits.reshape(-1, photo.logits.shape[-1]) for photo in evidence.values()])
    index = EvidenceIndex(checksum(logits), rows)
    return locate_evidence(write_part(parent, writer, "logits", [logits], index), index)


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


def _read(path: str, place: int, window: tuple[slice, ...], expected: int) -> np.ndarray:
    try:
        data = read_entry(path, place, window)
    # Each step rejects bad bytes in its own way. Other errors, such as a lost connection, are not damage.
    except (FileNotFoundError, ValueError, ZstdError, LookupError, TypeError) as error:
        raise DamagedStore(f"{path} cannot be read ({error}). {REPAIR}") from error
    except RuntimeError as error:  # Such as a thread that cannot start.
        raise FumoError(f"Reading {path} failed ({error}). The store is unchanged; run again.") from error
    if checksum(data) != expected:
        raise DamagedStore(f"{path} is missing or has been altered. {REPAIR}")
    return data
