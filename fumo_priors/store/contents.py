"""What a store has committed, from its records alone. Nothing here reads a pixel or imports Zarr."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from msgspec import Struct

from ..errors import DamagedStore, FumoError
from ..files import is_remote
from ..settings import IMPORTED
from .location import files_below, store_path, subfolders
from .records import (
    RECORD_FILE,
    Catalog,
    EvidenceIndex,
    EvidenceRow,
    FileRow,
    LayerRow,
    MapIndex,
    MapRow,
    Marker,
    Root,
    SampleRow,
    read_record,
)

REPAIR = "To repair it, run its `fumo precompute` again with --verify."

AnyRow = TypeVar("AnyRow")


class Located(Struct, Generic[AnyRow], gc=False):
    part: str
    place: int  # The row's index in the part's arrays; for evidence, the checksum of the part's logits.
    row: AnyRow


def read_files(store: Path) -> dict[str, FileRow]:
    """The source files, by their paths when they were last listed."""
    return read_record(store / "files", dict[str, FileRow]) or {}


class Contents:
    """A snapshot of one store under its current scorer and map settings."""

    def __init__(self, path: str | Path, root: Root | None = None, leave_out: dict[Path, str] | None = None) -> None:
        self.path = store_path(path)
        if not (root := root or read_record(self.path, Root)):
            raise FumoError(f"{path} {'is not a fumo store' if self.path.exists() else 'does not exist'}.")
        self.root = root
        self.evidence_folder = self.path / "evidence" / root.scorer_fingerprint
        self.maps_folder = self.path / "maps" / root.maps_fingerprint
        self.damage = dict(leave_out or {})  # Parts that are left out, and why.
        self.touched: list[Path] = []  # Parts with a file that is newer than their marker.
        self.evidence_parts: dict[Path, Marker[EvidenceIndex]] = dict(
            self._markers(self.evidence_folder, Marker[EvidenceIndex])
        )
        self.map_parts: dict[Path, Marker[MapIndex]] = dict(self._markers(self.maps_folder, Marker[MapIndex]))

        self.evidence: dict[str, Located[EvidenceRow]] = {}
        for part, evidence_marker in self.evidence_parts.items():
            name, checksum = str(part), evidence_marker.index.checksum
            for row in evidence_marker.index.rows:
                best = self.evidence.get(row.mixed)
                if not best or 0 < best.row.queries_left >= row.queries_left:
                    self.evidence[row.mixed] = Located(name, checksum, row)
        self.maps: dict[str, Located[MapRow]] = {}
        self.layers: dict[str, Located[LayerRow]] = {}
        for part, marker in self.map_parts.items():
            name = str(part)
            self.maps.update((r.key, Located(name, i, r)) for i, r in enumerate(marker.index.rows))
            self.layers.update((r.hash, Located(name, i, r)) for i, r in enumerate(marker.index.layers))

    @cached_property
    def catalog(self) -> Catalog:
        return read_record(self.path / "catalog", Catalog) or Catalog()

    @cached_property
    def complete(self) -> list[SampleRow]:
        return [sample for sample in self.catalog.samples if self.is_complete(sample)]

    @property
    def is_imported(self) -> bool:
        return self.root.scorer.settings.model == IMPORTED

    def is_scored(self, sample: SampleRow) -> bool:
        located = self.evidence.get(sample.mixed)
        return self.is_imported or (located is not None and located.row.queries_left == 0)

    def is_complete(self, sample: SampleRow) -> bool:
        return (
            sample.key in self.maps
            and (not sample.target or sample.target in self.layers)
            and (not sample.reflection or sample.reflection in self.layers)
            and self.is_scored(sample)
        )

    def failures(self) -> dict[str, str]:
        """The cause, by id, for each incomplete sample that was tried. The others are pending."""
        causes: dict[str, str] = {}
        for writer in subfolders(self.path / "failures"):
            causes |= read_record(writer, dict[str, str]) or {}
        return {
            sample.id: cause
            for sample in self.catalog.samples
            if (cause := sample.problem or causes.get(failure_key(sample))) and not self.is_complete(sample)
        }

    def _markers(self, parent: Path, kind: Any) -> Iterator[tuple[Path, Any]]:
        def read(part: Path) -> Any:
            try:
                if part not in self.damage and (marker := read_record(part, kind)):
                    self._check_files(part, marker.sizes)
                    return marker
            except DamagedStore as error:
                self.damage[part] = str(error)
            return None

        parts = subfolders(parent)
        with ThreadPoolExecutor(32 if is_remote(parent) else 1) as pool:
            return ((part, marker) for part, marker in zip(parts, pool.map(read, parts), strict=True) if marker)

    def _check_files(self, part: Path, sizes: dict[str, int]) -> None:
        found = files_below(part)
        for name, size in (sizes | {RECORD_FILE: None}).items():
            if name not in found:
                raise DamagedStore(f"{part / name} is missing.")
            if size not in (None, found[name].size):
                raise DamagedStore(f"{part / name} has {found[name].size:,} bytes, not the {size:,} that were written.")
        if any(found[name].modified > found[RECORD_FILE].modified for name in sizes):
            self.touched.append(part)


def failure_key(sample: SampleRow) -> str:
    return f"{sample.key}/{sample.reflection}"


def is_committed(part: Path) -> bool:
    return (part / RECORD_FILE).exists()
