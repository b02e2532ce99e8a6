"""Walking a store's committed parts, one marker at a time, to learn which samples are complete."""

import itertools
from collections.abc import Container, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import Struct

from ..errors import DamagedStore, FumoError
from ..runtime.files import exists, is_remote
from ..settings import IMPORTED
from .location import files_below, store_path, subfolders
from .records import (
    RECORD_FILE,
    ArrayIndex,
    EvidenceIndex,
    EvidenceRow,
    Kind,
    MapIndex,
    Marker,
    Root,
    SampleRow,
    read_record,
)
from .shelf import HashedKeys, Stack, stacks_of


class Located(Struct, gc=False):
    """Where a photo's evidence lies."""

    part: str
    checksum: int  # Of the part's logits.
    row: EvidenceRow


class Snapshot:
    """One store at one moment, under its current scorer and map settings. A subclass keeps what it needs of it."""

    scored: Container[str]  # Photos with whole evidence, by hash.
    keys: Mapping[Kind, Container[str]]  # As `SampleRow.needs` gives them.

    def __init__(self, path: str | Path, root: Root | None = None, leave_out: dict[Path, str] | None = None) -> None:
        self.path = store_path(path)
        if not (root := root or read_record(self.path, Root)):
            raise FumoError(f"{path} {'is not a fumo store' if self.path.exists() else 'does not exist'}.")
        self.root = root
        self.evidence_folder = self.path / "evidence" / root.scorer_fingerprint
        self.folders = {kind: self.path / name for kind, name in root.folders().items()}
        self.format_1_folder = self.path / "maps" / root.maps_fingerprint  # Read as it is, and never added to.
        self.damage = dict(leave_out or {})  # Parts that are left out, and why.
        self.touched: list[Path] = []  # Parts with a file that is newer than their marker.
        self.evidence_parts: list[Path] = []
        self.map_parts: list[Path] = []

    @property
    def is_imported(self) -> bool:
        return self.root.scorer.settings.model == IMPORTED

    def is_scored(self, sample: SampleRow) -> bool:
        return self.is_imported or sample.mixed in self.scored

    def is_complete(self, sample: SampleRow) -> bool:
        keys, images = self.keys, self.keys["images"]
        return (  # `needs` spelt out, as opening a store asks this of every sample.
            sample.key in keys["intensity"]
            and sample.mixed in images
            and sample.mixed in keys["lowpass"]
            and (not sample.target or sample.target in images)
            and (not sample.reflection or sample.reflection in images)
            and (not sample.extra or all(sample.extra_key(one) in keys["extra"] for _, one in sample.extra))
            and self.is_scored(sample)
        )

    @property
    def current_folders(self) -> list[Path]:
        return [self.evidence_folder, self.format_1_folder, *self.folders.values()]

    def read_stacks(self, part: Path) -> list[Stack]:
        """Of a part that is not evidence, or none if it is not committed."""
        marker = read_record(part, self._marker_type(part.parent))
        return list(stacks_of(part, marker.index, marker.sizes)) if marker else []

    def _marker_type(self, folder: Path) -> Any:
        return Marker[MapIndex] if folder.parent.name == "maps" else Marker[ArrayIndex]

    def _walk_evidence(self) -> Iterator[Located]:
        for part, marker in self._markers(self.evidence_folder, Marker[EvidenceIndex]):
            self.evidence_parts.append(part)
            yield from locate_evidence(part, marker.index)

    def _walk_stacks(self) -> Iterator[Stack]:
        for folder in (self.format_1_folder, *self.folders.values()):
            for part, marker in self._markers(folder, self._marker_type(folder)):
                self.map_parts.append(part)
                yield from stacks_of(part, marker.index, marker.sizes)

    def _markers(self, parent: Path, kind: Any) -> Iterator[tuple[Path, Any]]:
        def read(part: Path) -> Any:
            try:
                if part not in self.damage and (marker := read_record(part, kind)):
                    self._check_files(part, marker.sizes)
                    return marker
            except DamagedStore as error:
                self.damage[part] = str(error)
            return None

        parts, at_once = subfolders(parent), 32
        with ThreadPoolExecutor(at_once) as pool:
            for start in range(0, len(parts), at_once):
                some = parts[start : start + at_once]
                markers = pool.map(read, some) if is_remote(parent) else map(read, some)
                yield from ((part, marker) for part, marker in zip(some, markers, strict=True) if marker)

    def _check_files(self, part: Path, sizes: dict[str, int]) -> None:
        found = files_below(part)
        for name, size in (sizes | {RECORD_FILE: None}).items():
            if name not in found:
                raise DamagedStore(f"{part / name} is missing.")
            if size not in (None, found[name].size):
                raise DamagedStore(f"{part / name} has {found[name].size:,} bytes, not the {size:,} that were written.")
        if any(found[name].modified > found[RECORD_FILE].modified for name in sizes):
            self.touched.append(part)


class Coverage(Snapshot):
    """What a job needs to know: only which work is done and in which part, in twelve bytes for each array."""

    keys: dict[Kind, HashedKeys]

    def __init__(self, path: Path, root: Root) -> None:
        super().__init__(path, root)
        self.partly_scored: dict[str, Located] = {}
        self.scored = scored = HashedKeys()
        for part, found in itertools.groupby(self._walk_evidence(), lambda located: located.part):
            whole = []
            for located in found:
                if located.row.queries_left:
                    keep_fullest(self.partly_scored, located)
                else:
                    whole.append(located.row.mixed)
                    self.partly_scored.pop(located.row.mixed, None)
            scored.add(whole, self.evidence_folder / part.rpartition("/")[2])
        self.keys = {kind: HashedKeys() for kind in self.folders}
        for stack in self._walk_stacks():
            self.keys[stack.kind].add(stack.index.keys, stack.part)
        for keys in (scored, *self.keys.values()):
            keys.sort()

    def part_with_image(self, content: str) -> Path | None:
        return self.keys["images"].part_of(content) or self._format_1_images.part_of(content)

    @cached_property
    def _format_1_images(self) -> HashedKeys:
        """Those of this size that lie among the maps of other settings, and can be copied from there."""
        images = HashedKeys()
        for folder in subfolders(self.path / "maps"):
            with suppress(DamagedStore):  # Then the photos are decoded again.
                if (root := read_record(folder, Root)) and root.maps.size == self.root.maps.size:
                    for stack in (stack for part in subfolders(folder) for stack in self.read_stacks(part)):
                        images.add(stack.index.keys if stack.kind == "images" else [], stack.part)
        images.sort()
        return images


def locate_evidence(part: Path, index: EvidenceIndex) -> list[Located]:
    name = str(part)
    return [Located(name, index.checksum, row) for row in index.rows]


def keep_fullest(evidence: dict[str, Located], found: Located) -> None:
    """Of a photo's checkpoints the first whole one counts, or else the last with the fewest queries left."""
    best = evidence.get(found.row.mixed)
    if not best or 0 < best.row.queries_left >= found.row.queries_left:
        evidence[found.row.mixed] = found


def is_committed(part: Path) -> bool:
    return exists(part / RECORD_FILE)
