"""Writing results safely: never half a file, and never into somebody else's folder."""

import json
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from ..errors import FumoError

PARTIAL_PREFIX = ".fumo-"


def is_remote(path: object) -> bool:
    """Whether it is the `UPath` of a store on object storage, where a write is whole by itself."""
    return not isinstance(path, str | Path)


def expanded(path: str | Path) -> Path:
    """With `~` filled in. Unlike `Path.expanduser`, this leaves a name such as `~old` as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def exists(path: Path) -> bool:
    """`Path.exists` takes some I/O errors for absence. Wherever absence lets us delete, they must be raised."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def write_whole(path: Path, data: bytes | Iterable[bytes], durable: bool = False) -> None:
    """Create or replace `path` in one step. `durable` also makes it outlast a power cut."""
    pieces = [data] if isinstance(data, bytes) else data
    if is_remote(path):
        path.write_bytes(b"".join(pieces))
        return
    with replacing(path, durable) as partial, partial.open("wb") as file:
        file.writelines(pieces)


@contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[Path]:
    """A temporary path to write to, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(PARTIAL_PREFIX + uuid.uuid4().hex)
    try:
        yield partial
        if durable:
            flush_to_disk(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    for partial in folder.glob(PARTIAL_PREFIX + "[0-9a-f]" * 32):
        partial.unlink()


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file)


def lock_of(folder: Path, name: str) -> FileLock:
    if is_remote(folder):  # Object storage has no locks, so this one holds on this machine only.
        folder, name = Path(tempfile.gettempdir()), uuid.uuid5(uuid.NAMESPACE_URL, f"{folder}/{name}").hex
    return FileLock(folder / f"{PARTIAL_PREFIX}{name}.lock")


@contextmanager
def sole_writer(folder: Path, name: str = "job") -> Iterator[None]:
    """Create `folder`, and refuse if a live process is doing the job of this name in it."""
    if not is_remote(folder):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = lock_of(folder, name).acquire(timeout=3)  # Another shard may hold it to tidy up.
    except Timeout:
        raise FumoError(f"Another fumo command is writing to {folder}.") from None
    with lock:
        yield


def local_output(path: str | Path) -> Path:
    if re.match(r"\w{2,}:/", str(path)):
        raise FumoError(f"Only a store can be on object storage. This output needs a local path, not {path}.")
    return expanded(path).resolve()


def replaceable(path: str | Path, suffixes: tuple[str, ...], is_ours: Callable[[IO[bytes]], bool]) -> Path:
    """`local_output` for one file, which must be new or be what the same command wrote before."""
    file = local_output(path)
    if file.suffix.lower() not in suffixes:
        raise FumoError(f"{path} must end in {' or '.join(suffixes)}.")
    if exists(file):
        with file.open("rb") as opened:
            if not is_ours(opened):
                raise FumoError(f"{path} exists and was not made by this command. Name another file.")
    return file


def is_vacant(folder: Path) -> bool:
    """Whether it is absent, or a folder with nothing but what a killed start left behind."""
    if not folder.is_dir():
        return not exists(folder)
    return all(child.name.startswith(PARTIAL_PREFIX) for child in folder.iterdir())


def claim_folder(folder: Path, record_name: str, record: dict[str, Any]) -> dict[str, Any]:
    """Start a job in a vacant folder, or continue one whose record has these values. Gives the whole record."""
    path = folder / record_name
    if is_vacant(folder):
        write_whole(path, json.dumps(record, indent=2).encode(), durable=True)
    try:
        found = dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, RecursionError):
        raise FumoError(f"{folder} exists and was not made by this command. Name a new or an empty folder.") from None
    wanted = json.loads(json.dumps(record))
    if changed := [
        f"{key} is {found.get(key)!r} there and {wanted[key]!r} now" for key in wanted if found.get(key) != wanted[key]
    ]:
        raise FumoError(f"{folder} was made with other settings: {'; '.join(changed)}. Name another folder.")
    return found
