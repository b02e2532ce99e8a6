"""Manifests: JSON Lines that name each sample's files."""

import os
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from .errors import FumoError
from .progress import log

ROLES = ("mixed", "target", "reflection", "prior")
_KEYS = {key: key for key in ("id", "group", *ROLES)} | {"conditioning_image": "mixed", "image": "target"}


@dataclass(slots=True)
class Entry:
    """One sample's files, as absolute paths."""

    id: str
    mixed: str
    target: str | None = None
    reflection: str | None = None
    prior: str | None = None  # A float `.npy` intensity map made elsewhere.
    group: str | None = None  # The scene. Samples of one group never fall on both sides of a split.
    problem: str | None = None  # Why it cannot be used, where the listing already shows that.


@dataclass
class Listing:
    """What a source holds."""

    origin: str  # The source's absolute path, which tells it from a store's other sources.
    entries: list[Entry]
    unmatched: dict[str, str] = field(default_factory=dict)  # Images that are in no entry, and why.
    real_test: list[Entry] = field(default_factory=list)  # The Real dataset's published test pairs.


def read_manifest(path: Path) -> Listing:
    """Read fumo's or the FUMO authors' JSON Lines, or a `.txt` list with `input target` on each line."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise FumoError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    folder = str(path.parent)
    read_line = _pair_line if path.suffix.lower() == ".txt" else _json_line
    numbered: list[tuple[int, Entry]] = []
    ignored: set[str] = set()
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip(" \t\r\ufeff"):  # Joining files leaves a BOM at the start of any line.
            try:
                numbered.append((number, _entry(read_line(line), folder, ignored)))
            except ValueError as error:
                raise FumoError(f"{path}, line {number}: {error}") from None
    if ignored := ignored - {"text"}:
        log.warning(f"{path}: ignoring the unknown keys {', '.join(sorted(ignored))}.")
    _name_by_path([entry for _, entry in numbered if not entry.id], folder)
    return Listing(str(path), list(_distinct(numbered, path)))


def manifest_bytes(entries: Iterable[Entry], manifest_folder: Path) -> bytes:
    """A manifest with relative paths, so that it can move together with the images."""
    relative_folders: dict[str, str] = {}
    start = manifest_folder.resolve()

    def relative(file: str) -> str:
        folder, name = os.path.split(file)
        if folder not in relative_folders:
            relative_folders[folder] = Path(os.path.relpath(folder, start)).as_posix()
        return posixpath.normpath(f"{relative_folders[folder]}/{name}")

    rows = (
        {"id": entry.id}
        | {role: relative(file) for role in ROLES if (file := getattr(entry, role))}
        | ({"group": entry.group} if entry.group else {})
        for entry in entries
    )
    return msgspec.json.Encoder().encode_lines(rows)


def _json_line(line: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(line, type=dict[str, Any])
    except msgspec.DecodeError as error:
        hint = " Write each backslash in a path twice, or use /." if "escape" in str(error) else ""
        raise ValueError(f"each line must be one JSON object ({error}).{hint}") from None


def _pair_line(line: str) -> dict[str, Any]:
    paths = line.split("\t") if "\t" in line else line.split()
    if len(paths) != 2:
        raise ValueError("expected two paths, `input target`, with a tab between them if they hold spaces.")
    # RRW's lists start their paths with a slash, though they are relative to the dataset.
    paths = [path if Path(path).parent.is_dir() and path[0] == "/" else path.lstrip("/") for path in paths]
    return dict(zip(("mixed", "target"), paths, strict=True))


def _entry(row: dict[str, Any], folder: str, ignored: set[str]) -> Entry:
    fields = {}
    for written, value in row.items():
        key = _KEYS.get(written.strip().lower())
        if key is None:
            ignored.add(written)
        elif value is None or value == "":
            continue
        elif key in fields:
            raise ValueError(f"`{key}` is given twice, once as `{written}`.")
        elif key not in ROLES and type(value) in (str, int):
            fields[key] = str(value).strip()
        elif not isinstance(value, str) or any(character < " " for character in value):
            raise ValueError(f"`{written}` must be plain text, not {value!r}. In paths, use / or \\\\.")
        else:
            file = os.path.expanduser(value.strip().replace("\\", "/"))  # noqa: PTH111 (pathlib is slow)
            fields[key] = posixpath.normpath(posixpath.join(folder, file))
    if "mixed" not in fields:
        raise ValueError(f"no `mixed` (or `conditioning_image`) among its keys: {', '.join(row)}.")
    return Entry(**{"id": "", **fields})


def _name_by_path(entries: list[Entry], folder: str) -> None:
    """Ids are paths from the nearest folder that holds the manifest and all these images."""
    root = os.path.commonpath([folder, *{entry.mixed.rpartition("/")[0] or "/" for entry in entries}])
    for entry in entries:
        entry.id = entry.mixed[len(root) :].lstrip("/")


def _distinct(numbered: list[tuple[int, Entry]], path: Path) -> Iterator[Entry]:
    seen: dict[str, tuple[int, Entry]] = {}
    for number, entry in numbered:
        first_number, first = seen.setdefault(entry.id, (number, entry))
        if first is entry:
            yield entry
        elif first != entry:
            raise FumoError(
                f"{path}: lines {first_number} and {number} are different samples with one id, "
                f"{entry.id!r}. Give each its own `id`."
            )
