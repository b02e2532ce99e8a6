"""What a store has committed, from its records alone. Nothing here reads a pixel or imports Zarr."""

from collections import Counter
from functools import cached_property
from pathlib import Path

from ..errors import BadInput, DamagedStore
from ..settings import Shape
from .location import subfolders
from .records import Catalog, FileRow, Root, SampleRow, Statistics, read_record
from .shelf import Shelf
from .snapshot import Located, Snapshot, keep_fullest

REPAIR = "To repair it, run its `fumo precompute` again with --verify."


def read_files(store: Path) -> dict[str, FileRow]:
    """The source files, by their paths when they were last listed."""
    return read_record(store / "files", dict[str, FileRow]) or {}


class SourceFiles:
    """Where `precompute` last saw each of a store's files."""

    def __init__(self, store: Path) -> None:
        self._paths: dict[str, list[str]] = {}
        for path, file in read_files(store).items():
            self._paths.setdefault(file.hash, []).append(path)

    def find(self, content: str, sample_id: str = "") -> str:
        """Of the files with this hash, one that still exists, and the sample's own if it is among them."""
        if content not in self._paths:
            raise BadInput("its source file has been edited since; run precompute again")
        paths = self._paths[content]
        return max(paths, key=lambda path: (Path(path).exists(), path.endswith(sample_id))) if paths[1:] else paths[0]


class Contents(Snapshot):
    """What a reader needs to know: where each photo's evidence and arrays are."""

    def __init__(self, path: str | Path, root: Root | None = None, leave_out: dict[Path, str] | None = None) -> None:
        super().__init__(path, root, leave_out)
        self.evidence: dict[str, Located] = {}
        for located in self._walk_evidence():
            keep_fullest(self.evidence, located)
        self.scored = {mixed for mixed, located in self.evidence.items() if not located.row.queries_left}
        self.shelves = {kind: Shelf() for kind in self.folders}
        for stack in self._walk_stacks():
            self.shelves[stack.kind].add(stack)
        self.keys = {kind: shelf.keys for kind, shelf in self.shelves.items()}

    def statistics(self, sample: SampleRow) -> Statistics:
        return self.shelves["intensity"].statistics(sample.key)

    def stored_shape(self, sample: SampleRow) -> Shape:
        return self.shelves["intensity"][sample.key].shape

    @cached_property
    def catalog(self) -> Catalog:
        return read_record(self.path / "catalog", Catalog) or Catalog()

    @cached_property
    def complete(self) -> list[SampleRow]:
        return [sample for sample in self.catalog.samples if self.is_complete(sample)]

    def extra_names(self) -> dict[str, int]:
        return dict(Counter(name for row in self.complete for name, _ in row.extra))

    @property
    def pending(self) -> int:
        return len(self.catalog.samples) - len(self.complete) - len(self.failures)

    def require_undamaged(self) -> None:
        if self.damage:
            raise DamagedStore(f"{next(iter(self.damage.values()))} {REPAIR}")

    @cached_property
    def failures(self) -> dict[str, str]:
        """The cause, by id, for each incomplete sample that was tried. The others are pending."""
        if len(self.complete) == len(self.catalog.samples):
            return {}
        causes: dict[str, str] = {}
        for writer in subfolders(self.path / "failures"):
            causes |= read_record(writer, dict[str, str]) or {}
        return {
            sample.id: cause
            for sample in self.catalog.samples
            if (cause := sample.problem or causes.get(failure_key(sample))) and not self.is_complete(sample)
        }


def failure_key(sample: SampleRow) -> str:
    return "/".join([sample.key, sample.reflection, *dict(sample.extra).values()])
