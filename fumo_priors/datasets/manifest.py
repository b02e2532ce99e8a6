"""Manifests: JSON Lines or CSV that name each sample's files."""

import csv
import difflib
import io
import os
import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from ..errors import FumoError
from ..priors.extra import is_extra_name
from ..runtime.files import local_output, write_whole
from ..runtime.progress import log
from .roles import TARGET_WORDS, words

ROLES = ("mixed", "target", "reflection", "prior")
MANIFEST_SUFFIXES = (".jsonl", ".ndjson", ".json", ".txt", ".csv", ".tsv")
_LABELS = ("group", "cut_from")
_KEYS = {key: key for key in ("id", *_LABELS, *ROLES)} | {"conditioning_image": "mixed", "image": "target"}

Half = Literal["train", "test"]
Rows = tuple[Iterator[tuple[int, Any]], Callable[[Any], dict[str, Any]]]  # Numbered lines, and how to read one.


@dataclass(slots=True)
class Entry:
    """One sample's files, as absolute paths."""

    id: str
    mixed: str
    target: str | None = None
    reflection: str | None = None
    prior: str | None = None  # A float `.npy` intensity map made elsewhere.
    group: str | None = None  # The scene. Samples of one group never fall on both sides of a split.
    cut_from: str | None = None  # The hash and the signature of the photo that a synthetic pair's scene came from.
    extra: dict[str, str] | None = None  # The user's own maps, by name.
    half: Half | None = None  # Set where its source holds both halves of a dataset.
    problem: str | None = None  # Why it cannot be used, where the listing already shows that.


@dataclass
class Listing:
    """What a source holds."""

    origin: str  # The source's absolute path, which tells it from a store's other sources.
    entries: list[Entry]
    unmatched: dict[str, str] = field(default_factory=dict)  # Images that are in no entry, and why.
    unread: dict[str, str] = field(default_factory=dict)  # Photos of kinds that fumo cannot read, and why.
    unread_endings: Counter[str] = field(default_factory=Counter)  # Those too that have a readable twin.
    holds_real: bool = False  # Whether a folder in it is numbered as the Real dataset is.
    own_outputs: list[str] = field(default_factory=list)  # Folders that were left out because fumo made them.


def read_manifest(path: Path) -> Listing:
    """Read fumo's or the FUMO authors' JSON Lines, a CSV with the same keys, or a `.txt` list of `input target`."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise FumoError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    folder, suffix = str(path.parent), path.suffix.lower()
    numbered: list[tuple[int, Entry]] = []
    ignored: set[str] = set()
    lines, read_line = _table(text, path) if suffix in (".csv", ".tsv") else _lines(text, suffix)
    for number, line in lines:
        try:
            numbered.append((number, _entry(read_line(line), folder, ignored)))
        except ValueError as error:
            raise FumoError(f"{path}, line {number}: {error}") from None
    _check_unknown_keys(ignored - {"text"}, [entry for _, entry in numbered], path)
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
        | ({"extra": {name: relative(file) for name, file in entry.extra.items()}} if entry.extra else {})
        | {key: value for key in _LABELS if (value := getattr(entry, key))}
        for entry in entries
    )
    return msgspec.json.Encoder().encode_lines(rows)


def manifest_path(output: str | Path) -> Path:
    if (path := local_output(output)).suffix != ".jsonl":
        raise FumoError(f"A manifest's name must end in .jsonl, which {path} does not.")
    return path


@contextmanager
def write_manifests(contents: dict[Path, bytes], overwrite: bool) -> Iterator[None]:
    """Refuse before the block if any would replace other contents, and write them after it."""
    for path, content in contents.items():
        if not overwrite and path.exists() and path.read_bytes() != content:
            raise FumoError(f"{path} exists and would change. Give --overwrite, or another name.")
    yield
    for path, content in contents.items():
        write_whole(path, content)


def _lines(text: str, suffix: str) -> Rows:
    # Joining files leaves a BOM at the start of any line.
    stripped = enumerate((line.strip(" \t\r\ufeff") for line in text.split("\n")), 1)
    return (one for one in stripped if one[1]), _pair_line if suffix == ".txt" else _json_line


def _table(text: str, path: Path) -> Rows:
    """The header is the first row that names the mixed image's column, which also shows the delimiter."""
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip(" \xa0\ufeff") for cell in row]) for row in reader]
        except csv.Error as error:
            raise FumoError(f"{path}, line {reader.line_num}: {error}.") from None
        rows = [row for row in rows if any(row[1])]
        if header := next((row for row in rows if any(_KEYS.get(cell.lower()) == "mixed" for cell in row[1])), None):
            break
    else:
        raise FumoError(f"{path} needs a header row that names its columns: `mixed`, and `target` for pairs.")
    first, names = header
    if repeated := [name for name, count in Counter(names).items() if count > 1 and name]:
        raise FumoError(f"{path}, line {first}: two columns are named `{repeated[0]}`.")

    def read_row(cells: list[str]) -> dict[str, Any]:
        if any(cells[len(names) :]):
            raise ValueError(f"it has more cells than the header. Put quotes around a name with {delimiter!r} in it.")
        return dict(zip(names, cells, strict=False))

    return (row for row in rows if row[0] > first and row[1] != names), read_row


def _check_unknown_keys(keys: set[str], entries: list[Entry], path: Path) -> None:
    """Other tools' keys do no harm, but a misspelt one would lose the targets or the scenes."""
    for written in sorted(keys):
        parts = set(words(written))
        meant = difflib.get_close_matches(written.lower(), ["group", "target", "reflection", "extra"], 1, 0.8)
        meant += ["target"] * bool(parts & {*TARGET_WORDS, "clean"}) + ["group"] * bool(parts & {"group", "scene"})
        if meant and not all(getattr(entry, meant[0]) for entry in entries):
            raise FumoError(f"{path}: fumo does not know the key `{written}`. Rename it to `{meant[0]}`, or remove it.")
    if keys:
        log.warning(f"{path}: ignoring the unknown keys {', '.join(sorted(keys))}.")


def _json_line(line: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(line, type=dict[str, Any])
    except RecursionError:
        raise ValueError("it is nested too deeply for a manifest.") from None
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
    fields: dict[str, Any] = {}
    for written, value in row.items():
        key = _KEYS.get(written.strip().lower())
        if written.strip().lower().partition(".")[0] == "extra":
            if maps := _extra(written.strip(), value, folder):
                fields["extra"] = fields.get("extra", {}) | maps
        elif key is None:
            ignored.update({written} if value not in (None, "") else ())
        elif value is None or value == "":
            continue
        elif key in fields:
            raise ValueError(f"`{key}` is given twice, once as `{written}`.")
        elif key not in ROLES and type(value) in (str, int):
            fields[key] = str(value).strip()
        else:
            fields[key] = _path(written, value, folder)
    if "mixed" not in fields:
        raise ValueError(f"no `mixed` (or `conditioning_image`) among its keys: {', '.join(row)}.")
    return Entry(**{"id": "", **fields})


def _path(key: str, value: Any, folder: str) -> str:
    if not isinstance(value, str) or any(character < " " for character in value):
        raise ValueError(f"`{key}` must be plain text, not {value!r}. In paths, use / or \\\\.")
    file = os.path.expanduser(value.strip().replace("\\", "/"))  # noqa: PTH111 (pathlib is slow)
    return posixpath.normpath(posixpath.join(folder, file))


def _extra(key: str, value: Any, folder: str) -> dict[str, str]:
    """From `"extra": {"depth": PATH}`, or from a column `extra.depth`."""
    maps = {key.partition(".")[2]: value} if "." in key else value or {}
    if not isinstance(maps, dict):
        raise ValueError('`extra` takes paths by name, as in {"depth": "1.npy"}. In a CSV, name a column extra.depth.')
    for name in maps:
        if not is_extra_name(name):
            raise ValueError(f"{name!r} cannot name an extra map. Use letters and digits, and no name of fumo's own.")
    return {name: _path(name, path, folder) for name, path in maps.items() if path not in (None, "")}


def _name_by_path(entries: list[Entry], folder: str) -> None:
    """Ids are paths from the nearest folder that holds the manifest and all these images."""
    folders = {entry.mixed.rpartition("/")[0] or "/" for entry in entries}
    root = os.path.commonpath([folder, *folders])
    if root == "/" and folders:  # The ids would be absolute paths, and go into results and reports.
        root = os.path.commonpath(folders)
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
