"""From a listing's paths to content hashes and sizes, reading only the files that have changed."""

import io
import os
from concurrent.futures import ThreadPoolExecutor

from ..errors import BadInput
from ..images.decoder import Picture
from ..images.pixels import content_hash, read_bytes
from ..priors.imported import prior_shape
from ..runtime.progress import progress_bar
from ..settings import Shape
from ..store.records import FileRow, SampleRow
from .manifest import Entry, Listing

_MOST_TASKS = 500


def scan(
    listings: list[Listing], known: dict[str, FileRow], with_priors: bool
) -> tuple[dict[str, list[SampleRow]], dict[str, FileRow]]:
    """Each source's samples by its origin, and the readable files by their paths."""
    roles = ("mixed", "target", "reflection", "prior")[: 4 if with_priors else 3]
    files, problems = _read_files(listings, roles, known)

    def row(entry: Entry) -> SampleRow:
        named = {role: path for role in roles if (path := getattr(entry, role))}
        extra = sorted(entry.extra.items()) if entry.extra else []
        paths = [*named.values(), *(path for _, path in extra)]
        problem = entry.problem or next((problems[path] for path in paths if path in problems), None)
        if with_priors and not entry.prior:
            problem = problem or "its line has no `prior` to import"
        if problem := problem or _unequal_sizes({role: files[path] for role, path in named.items()}):
            return SampleRow(entry.id, 0, problem=problem)
        hashes = {role: files[path].hash for role, path in named.items()}
        labels = {"group": entry.group or "", "cut_from": entry.cut_from or ""}
        own = tuple((name, files[path].hash) for name, path in extra)
        return SampleRow(entry.id, 0, files[entry.mixed].shape, **labels, **hashes, extra=own)

    return {listing.origin: [row(entry) for entry in listing.entries] for listing in listings if listing.entries}, files


def _read_files(
    listings: list[Listing], roles: tuple[str, ...], known: dict[str, FileRow]
) -> tuple[dict[str, FileRow], dict[str, str]]:
    """The readable files, and the others' problems, by their paths."""
    entries = [entry for listing in listings for entry in listing.entries if not entry.problem]
    paths = {path: role for role in roles for entry in entries if (path := getattr(entry, role))}
    files = {path: known[path] for path in paths if path in known and all(known[path].shape)}
    for path in (path for entry in entries if entry.extra for path in entry.extra.values() if path not in paths):
        paths[path] = "extra"
        files |= {path: known[path]} if path in known else {}
    files = {path: file for path, file in files.items() if file.stamp == _stamp(path)}
    problems, shapes = {}, dict[Shape, Shape]()

    def read(batch: list[str]) -> int:
        for path in batch:
            try:
                file = files[path] = _read_file(path, paths[path])
                file.shape = shapes.setdefault(file.shape, file.shape)  # Most files can share one tuple.
            except BadInput as error:
                problems[path] = str(error)
        return len(batch)

    changed = [path for path in paths if path not in files]
    each = 1 + len(changed) // _MOST_TASKS
    batches = (changed[start : start + each] for start in range(0, len(changed), each))
    with ThreadPoolExecutor(8) as pool, progress_bar("Listing", len(changed), "file") as bar:
        for count in pool.map(read, batches):
            bar.update(count)
    return files, problems


def _stamp(path: str) -> str | None:
    try:
        status = os.stat(path)  # noqa: PTH116 (pathlib is slow)
    except OSError:
        return None
    # The change time catches edits that keep the size and put the modification time back.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _read_file(path: str, role: str) -> FileRow:
    stamp, data = _stamp(path), read_bytes(path)
    if role == "extra":  # Its shape is judged when it is stored.
        return FileRow(stamp or "", content_hash(data), (0, 0))
    shape = prior_shape(io.BytesIO(data), path) if role == "prior" else Picture(data, path).shape
    return FileRow(stamp or "", content_hash(data), shape)


def _unequal_sizes(files: dict[str, FileRow]) -> str | None:
    height, width = files["mixed"].shape
    for role, file in files.items():
        if file.shape != (height, width):
            return f"sizes differ: the mixed image is {width}×{height}, its {role} {file.shape[1]}×{file.shape[0]}"
    return None
