"""Walking a store's committed parts, one marker at a time, to learn which samples are complete."""

from array import array
from bisect import bisect_left
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Generic, TypeVar

from msgspec import Struct

from ..errors import DamagedStore, FumoError
from ..runtime.files import exists, is_remote
from ..settings import IMPORTED
from .location import files_below, store_path, subfolders
from .records import RECORD_FILE, EvidenceIndex, EvidenceRow, MapIndex, Marker, Root, SampleRow, read_record

AnyRow = TypeVar("AnyRow")


class Located(Struct, Generic[AnyRow], gc=False):
    part: str
    place: int  # The row's index in the part's arrays; for evidence, the checksum of the part's logits.
    row: AnyRow


class Snapshot:
    """One store at one moment, under its current scorer and map settings. A subclass keeps what it needs of it."""

    scored: Container[str]  # Photos with whole evidence, by hash.
    maps: Container[str]  # By `SampleRow.key`.
    layers: Container[str]  # By hash.

    def __init__(self, path: str | Path, root: Root | None = None, leave_out: dict[Path, str] | None = None) -> None:
        self.path = store_path(path)
        if not (root := root or read_record(self.path, Root)):
            raise FumoError(f"{path} {'is not a fumo store' if self.path.exists() else 'does not exist'}.")
        self.root = root
        self.evidence_folder = self.path / "evidence" / root.scorer_fingerprint
        self.maps_folder = self.path / "maps" / root.maps_fingerprint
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
        return (
            sample.key in self.maps
            and (not sample.target or sample.target in self.layers)
            and (not sample.reflection or sample.reflection in self.layers)
            and self.is_scored(sample)
        )

    def _walk_evidence(self) -> Iterator[Located[EvidenceRow]]:
        for part, index in self._indices(self.evidence_folder, Marker[EvidenceIndex]):
            self.evidence_parts.append(part)
            yield from locate_evidence(part, index)

    def _walk_maps(self) -> Iterator[tuple[str, MapIndex]]:
        for part, index in self._indices(self.maps_folder, Marker[MapIndex]):
            self.map_parts.append(part)
            yield str(part), index

    def _indices(self, parent: Path, kind: Any) -> Iterator[tuple[Path, Any]]:
        def read(part: Path) -> Any:
            try:
                if part not in self.damage and (marker := read_record(part, kind)):
                    self._check_files(part, marker.sizes)
                    return marker.index
            except DamagedStore as error:
                self.damage[part] = str(error)
            return None

        parts, at_once = subfolders(parent), 32
        with ThreadPoolExecutor(at_once) as pool:
            for start in range(0, len(parts), at_once):
                some = parts[start : start + at_once]
                indices = pool.map(read, some) if is_remote(parent) else map(read, some)
                yield from ((part, index) for part, index in zip(some, indices, strict=True) if index)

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
    """What a job needs to know: only which work is done, in eight bytes for each photo, map and layer."""

    def __init__(self, path: Path, root: Root) -> None:
        super().__init__(path, root)
        self.partly_scored: dict[str, Located[EvidenceRow]] = {}
        scored, maps, layers = (array("q") for _ in range(3))
        for located in self._walk_evidence():
            if located.row.queries_left:
                keep_fullest(self.partly_scored, located)
            else:
                scored.append(hash(located.row.mixed))
                self.partly_scored.pop(located.row.mixed, None)
        for _, index in self._walk_maps():
            maps.extend(hash(row.key) for row in index.rows)
            layers.extend(hash(row.hash) for row in index.layers)
        self.scored, self.maps, self.layers = map(_Hashed, (scored, maps, layers))


class _Hashed:
    """Strings, known by `hash` alone. Python salts that in each process, so a rerun would undo a collision."""

    def __init__(self, hashes: "array[int]") -> None:
        self._sorted = array("q", sorted(hashes))

    def __contains__(self, text: object) -> bool:
        place = bisect_left(self._sorted, hash(text))
        return place < len(self._sorted) and self._sorted[place] == hash(text)


def locate_evidence(part: Path, index: EvidenceIndex) -> list[Located[EvidenceRow]]:
    name = str(part)
    return [Located(name, index.checksum, row) for row in index.rows]


def keep_fullest(evidence: dict[str, Located[EvidenceRow]], found: Located[EvidenceRow]) -> None:
    """Of a photo's checkpoints the first whole one counts, or else the last with the fewest queries left."""
    best = evidence.get(found.row.mixed)
    if not best or 0 < best.row.queries_left >= found.row.queries_left:
        evidence[found.row.mixed] = found


def is_committed(part: Path) -> bool:
    return exists(part / RECORD_FILE)
