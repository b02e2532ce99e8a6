"""What a store has committed, from its records alone. Nothing here reads a pixel or imports Zarr."""

from functools import cached_property
from pathlib import Path

from .location import subfolders
from .records import Catalog, EvidenceRow, FileRow, LayerRow, MapRow, Root, SampleRow, read_record
from .snapshot import Located, Snapshot, keep_fullest

REPAIR = "To repair it, run its `fumo precompute` again with --verify."


def read_files(store: Path) -> dict[str, FileRow]:
    """The source files, by their paths when they were last listed."""
    return read_record(store / "files", dict[str, FileRow]) or {}


class Contents(Snapshot):
    """What a reader needs to know: where each photo's evidence, maps and layers are."""

    maps: dict[str, Located[MapRow]]
    layers: dict[str, Located[LayerRow]]

    def __init__(self, path: str | Path, root: Root | None = None, leave_out: dict[Path, str] | None = None) -> None:
        super().__init__(path, root, leave_out)
        self.evidence: dict[str, Located[EvidenceRow]] = {}
        for located in self._walk_evidence():
            keep_fullest(self.evidence, located)
        self.scored = {mixed for mixed, located in self.evidence.items() if not located.row.queries_left}
        self.maps, self.layers = {}, {}
        for part, index in self._walk_maps():
            self.maps.update((row.key, Located(part, place, row)) for place, row in enumerate(index.rows))
            self.layers.update((row.hash, Located(part, place, row)) for place, row in enumerate(index.layers))

    @cached_property
    def catalog(self) -> Catalog:
        return read_record(self.path / "catalog", Catalog) or Catalog()

    @cached_property
    def complete(self) -> list[SampleRow]:
        return [sample for sample in self.catalog.samples if self.is_complete(sample)]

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


def failure_key(sample: SampleRow) -> str:
    return f"{sample.key}/{sample.reflection}"
