"""Walking a source folder: its images, the photos that fumo cannot read, and fumo's own outputs."""

import json
import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..images.png import SIGNATURE
from .manifest import Listing
from .roles import folded

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".tif", ".tiff", ".gif", ".bmp"),
    *(".heic", ".heif", ".hif", ".avif", ".jp2", ".j2k", ".ppm", ".pgm", ".pnm"),
)
_RAW = ".3fr .arw .cr2 .cr3 .crw .dng .erf .iiq .kdc .mos .mrw .nef .nrw .orf .pef .raf .raw .rw2 .rwl .sr2 .srw .x3f"
_OTHER = ".bpg .dds .exr .hdr .jpx .jxl .jxr .pcx .pfm .psb .psd .qoi .tga .wdp .xcf"
UNREAD_SUFFIXES = frozenset(f"{_RAW} {_OTHER}".split())
SYNTHESIS_RECORD, SYNTHESIS_MANIFEST = "synth.json", "manifest.jsonl"
ALIGNMENT_RECORD = "curate.json"
# The record that each command leaves in its output folder, and the keys that it has besides `format`.
_RECORD_KEYS = {
    SYNTHESIS_RECORD: {"recipe", "seed", "size", "photos", "undecodable"},
    "remove.json": {"weights", "strength", "maps", "files"},
    ALIGNMENT_RECORD: set(),
    "export.json": {"manifests"},
    "run.json": set(),
    "demo.json": set[str](),
}


class Tree:
    """The images below a root that no layout has taken yet. Paths are relative, with forward slashes."""

    def __init__(
        self, root: Path, only: list[Path] | None = None, skip: Path | None = None, with_outputs: bool = False
    ) -> None:
        self.root, self._skip, self._with_outputs = root, skip, with_outputs
        self.listing = Listing(str(root), [])
        self.images: dict[str, list[str]] = {}
        self.subfolders: dict[str, list[str]] = {}
        self._is_photo_ending = dict.fromkeys(UNREAD_SUFFIXES, True)
        for start in only or [root]:
            self._walk("/".join(start.relative_to(root).parts), frozenset())

    def peek(self, folder: str) -> Iterator[str]:
        yield from self.images[folder]
        for subfolder in self.subfolders[folder]:
            yield from self.peek(subfolder)

    def take(self, folder: str) -> list[str]:
        taken, self.images[folder] = self.images[folder], []
        return taken + [image for subfolder in self.subfolders[folder] for image in self.take(subfolder)]

    def children(self, folder: str) -> dict[str, str]:
        return {folded(posixpath.basename(subfolder)): subfolder for subfolder in self.subfolders[folder]}

    def _walk(self, folder: str, ancestors: frozenset[Path]) -> None:
        place = (self.root / folder).resolve()
        self.images[folder], self.subfolders[folder] = [], []
        if place in ancestors or (folder and place == self._skip):  # The first is a link back up the tree.
            return
        children = sorted(os.scandir(place), key=lambda child: child.name)
        records = (Path(child.path) for child in children if child.name in _RECORD_KEYS)
        if ancestors and not self._with_outputs and any(map(is_own_record, records)):
            self.listing.own_outputs.append(folder)
            return
        others = []
        for child in children:
            name = posixpath.join(folder, child.name)
            if child.name.startswith(".") or child.name in ("__MACOSX", "@eaDir", "lost+found"):
                continue
            if _is_folder(child):
                self.subfolders[folder] += [] if child.name.endswith(".zarr") else [name]
            elif child.name.lower().endswith(IMAGE_SUFFIXES):
                self.images[folder].append(name)
            else:
                others.append((name, child))
        self._note_unread(folder, others)
        for subfolder in self.subfolders[folder]:
            self._walk(subfolder, ancestors | {place})

    def _note_unread(self, folder: str, files: list[tuple[str, os.DirEntry[str]]]) -> None:
        readable = {folded(image.rpartition(".")[0]) for image in self.images[folder]} if files else set()
        for name, file in files:
            stem, ending = posixpath.splitext(name.lower())
            if file.is_symlink() and (fault := _link_fault(file)):
                self.listing.unread[name] = f"it is a link that cannot be followed ({fault})"
                continue
            if ending not in self._is_photo_ending:  # One file speaks for its ending, as there may be millions.
                self._is_photo_ending[ending] = file.is_file() and _begins_like_a_photo(file.path)
            if not self._is_photo_ending[ending]:
                continue
            self.listing.unread_endings[ending or "no ending"] += 1
            if folded(stem) not in readable:  # A camera's RAW file beside its JPEG is no photo lost.
                self.listing.unread[name] = unread_cause(ending)


def unread_cause(ending: str) -> str:
    if ending in UNREAD_SUFFIXES:
        return f"fumo cannot read {ending} files; export it as JPEG, PNG or TIFF"
    return "it looks like a photo, but lacks a photo's ending; rename it"


def is_own_record(file: Path) -> bool:
    """Whether a fumo command wrote it. Other programs use these names too."""
    with suppress(ValueError, RecursionError, FileNotFoundError, IsADirectoryError):
        record = json.loads(file.read_bytes())
        if isinstance(record, dict) and type(record.get("format")) is int:
            return record.keys() - {"format"} <= _RECORD_KEYS[file.name]
    return False


def _is_folder(child: os.DirEntry[str]) -> bool:
    return not (child.is_symlink() and _link_fault(child)) and child.is_dir()


def _link_fault(link: os.DirEntry[str]) -> str | None:
    try:
        link.stat()
    except OSError as error:
        return error.strerror
    return None


def _begins_like_a_photo(path: str) -> bool:
    with suppress(PermissionError), Path(path).open("rb") as file:
        return file.read(8).startswith((b"\xff\xd8\xff", SIGNATURE))
    return False
