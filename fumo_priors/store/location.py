"""Where a store lies: in a folder, or under a URL of object storage such as s3://bucket/priors.zarr."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import FumoError
from ..runtime.files import expanded, is_remote


class FileInfo(NamedTuple):
    size: int
    modified: float


def store_path(path: str | Path) -> Path:
    """A URL becomes a `UPath`, which has the methods of `Path` that stores use."""
    if is_remote(path):
        return path  # type: ignore[return-value]
    if "://" not in str(path):
        return expanded(path).resolve()
    try:
        from upath import UPath

        # Other writers add parts all the time, so no listing may be remembered.
        remote: Any = UPath(str(path).rstrip("/"), use_listings_cache=False)
        try:
            remote.fs.ls(remote.path)  # Credentials may be limited to the store's own prefix.
        except FileNotFoundError as error:
            if error.__cause__:  # The server's own error, about the bucket. Else the store is yet to be made.
                raise
    except ImportError as error:
        raise FumoError(f"A store at {path} needs fumo's `s3` extra ({error}).") from None
    except Exception as error:  # Each storage client has its own errors.
        raise FumoError(f"Cannot reach the bucket of {path}: {error}") from None
    return remote


def subfolders(folder: Any) -> list[Path]:
    with suppress(FileNotFoundError, NotADirectoryError):
        if not is_remote(folder):
            return sorted(Path(child.path) for child in os.scandir(folder) if child.is_dir())
        listed = folder.fs.ls(folder.path, detail=True)
        names = sorted(one["name"].rstrip("/").rpartition("/")[2] for one in listed if one["type"] == "directory")
        return [folder / name for name in names]
    return []


def files_below(folder: Any) -> dict[str, FileInfo]:
    """By their paths from `folder`. One request on object storage, however many there are."""
    if is_remote(folder):
        return {
            name.removeprefix(folder.path).lstrip("/"): FileInfo(one["size"], one["LastModified"].timestamp())
            for name, one in folder.fs.find(folder.path, detail=True).items()
        }
    found = {}
    for place, _, names in os.walk(folder, onerror=_raise_unless_gone):
        for file in (f"{place}/{name}" for name in names):
            with suppress(FileNotFoundError):  # A running job has just renamed or removed it.
                status = os.stat(file)  # noqa: PTH116 (pathlib is slow)
                found[file[len(str(folder)) + 1 :]] = FileInfo(status.st_size, status.st_mtime)
    return found


def read_range(file: str, start: int = 0, length: int | None = None) -> bytes:
    """Up to `length` bytes, by default all the rest. A negative `start` counts from the end."""
    if "://" in file:
        import fsspec

        system, name = fsspec.url_to_fs(file)
        end = start + length if length and start >= 0 else None
        return bytes(system.cat_file(name, start=start or None, end=end)[:length])
    with open(file, "rb") as opened:  # noqa: PTH123 (pathlib is slow)
        size = opened.seek(0, os.SEEK_END)
        opened.seek(min(size, max(0, size + start) if start < 0 else start))
        return opened.read(length)


def bytes_below(folder: Path) -> int:
    return sum(file.size for file in files_below(folder).values())


def move_folder(folder: Any, destination: Any) -> None:
    if is_remote(folder):
        for name in files_below(folder):
            folder.fs.mv((folder / name).path, (destination / name).path)
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):  # Another shard has just done it.
        folder.rename(destination)


def remove_folder(folder: Any) -> None:
    if not is_remote(folder):
        shutil.rmtree(folder, ignore_errors=True)
    elif files := folder.fs.find(folder.path):
        folder.fs.rm(files)


def _raise_unless_gone(error: OSError) -> None:
    """`os.walk` would pass over a folder that fails to list, and its files would seem to be missing."""
    if not isinstance(error, FileNotFoundError):
        raise error
