"""`open_store`: a store's complete samples, by id."""

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from ..errors import DamagedStore
from ..priors.boxes import BoxStatus
from ..priors.evidence import Evidence
from ..priors.imported import patch_scores
from ..priors.patches import expected_scores, label_probabilities, patch_size
from ..priors.residual import residual_of
from ..settings import MapSettings, ScorerSettings, Shape, fingerprint
from .arrays import read_evidence, read_stored
from .contents import Contents
from .location import store_path
from .records import Kind, Root, SampleRow
from .snapshot import is_committed

_reopened: dict[tuple[str, str], Contents] = {}


def open_store(path: str | Path) -> "Store":
    """Open a store for reading, as it is at this moment. A job may still be adding to it."""
    contents = Contents(path)
    if contents.damage or len(contents.complete) < len(contents.catalog.samples):
        contents = Contents(path)  # `fumo prune` may have moved a part meanwhile.
    contents.require_undamaged()
    return Store(contents)


def _without(part: str, store: Path, root: Root) -> Contents:
    """The store since that part went. One walk serves all the samples of all the parts that had gone by then."""
    known = _reopened.get(key := (str(store), root.maps_fingerprint))
    if not known or part in map(str, [*known.evidence_parts, *known.map_parts]):
        known = _reopened[key] = Contents(store, root)
    return known


class Sample:
    """One photo with its priors. Each array is read, and checked, when it is first used."""

    def __init__(self, contents: Contents, row: SampleRow) -> None:
        self.id = row.id
        self.hashes = row.pair  # Of the mixed image's file, and of the target's or an empty string.
        self.group = row.group or None
        self.source_shape: Shape = row.shape
        self.shape: Shape = contents.stored_shape(row)
        self._root, self._path, self._row = contents.root, contents.path, row
        self._places = {(kind, key): contents.shelves[kind][key] for kind, key in row.needs}
        self._evidence = contents.evidence.get(row.mixed)
        self.box_status: BoxStatus = contents.statistics(row).box_status

    def __repr__(self) -> str:
        height, width = self.shape
        return f"<Sample {self.id!r}, {width}×{height}>"

    @cached_property
    def mixed(self) -> np.ndarray:
        """(H, W, 3) uint8 RGB at the store's size."""
        return self.stored("mixed")

    @cached_property
    def target(self) -> np.ndarray | None:
        """Like `mixed`, or None."""
        return self._read("images", self._row.target) if self._row.target else None

    @cached_property
    def reflection(self) -> np.ndarray | None:
        """Like `mixed`, or None."""
        return self._read("images", self._row.reflection) if self._row.reflection else None

    @cached_property
    def intensity(self) -> np.ndarray:
        """(H, W) float32 in [0, 1]."""
        return self.stored("intensity") / np.float32(255)

    @cached_property
    def residual(self) -> np.ndarray:
        """(H, W, 3) float32, signed, for an image in [0, 1]."""
        # Read again, so that editing `self.mixed` in place cannot change the prior.
        return residual_of(self.stored("mixed"), self.stored("lowpass"))

    def stored(self, name: Literal["mixed", "lowpass", "intensity"]) -> np.ndarray:
        """One of its uint8 arrays as it is kept, for callers that crop before they convert."""
        return self._read(
            "images" if name == "mixed" else name, self._row.key if name == "intensity" else self._row.mixed
        )

    @cached_property
    def extra(self) -> dict[str, np.ndarray]:
        """The user's own maps by name, each (H, W) or (H, W, C) with the values of its file."""
        return {name: self.stored_extra(name) for name, _ in self._row.extra}

    def stored_extra(self, name: str) -> np.ndarray:
        """One of `extra`, without reading the others."""
        return self._read("extra", self._row.extra_key(dict(self._row.extra)[name]))

    def _read(self, kind: Kind, key: str) -> np.ndarray:
        stored = self._places[kind, key]
        try:
            return read_stored(stored)
        except DamagedStore:
            if not (now := self._after_pruning(stored.array.rpartition("/")[0])) or key not in now.keys[kind]:
                raise
            return read_stored(now.shelves[kind][key])

    def _after_pruning(self, part: str) -> Contents | None:
        """The store as it is now, if that part has gone. `fumo prune` moves what is still listed to a new one."""
        return None if is_committed(store_path(part)) else _without(part, self._path, self._root)

    @cached_property
    def evidence(self) -> Evidence | None:
        """The scorer's raw output, or None where the intensity was imported."""
        if not self._evidence:
            return None
        try:
            return read_evidence(self._evidence)
        except DamagedStore:
            if not (now := self._after_pruning(self._evidence.part)) or self._row.mixed not in now.scored:
                raise
            return read_evidence(now.evidence[self._row.mixed])

    @property
    def patch(self) -> int:
        """The side of a scored patch, in source pixels."""
        return patch_size(self.source_shape, self._root.scorer.settings)

    @cached_property
    def scores(self) -> np.ndarray:
        """(rows, columns) float32 in [1, 5], before any boost."""
        if self.evidence is None:
            return patch_scores(self.intensity, self.source_shape, self._root.scorer.settings, self._root.maps)
        return expected_scores(self.evidence.logits, self._root.maps.temperature)

    @property
    def probabilities(self) -> np.ndarray | None:
        """(rows, columns, 5) for None, Minor, Mid, Major and Critical; None if the intensity was imported."""
        if self.evidence is None:
            return None
        return label_probabilities(self.evidence.logits, self._root.maps.temperature)

    @cached_property
    def boxes(self) -> np.ndarray:
        """(n, 4) float32 x1, y1, x2, y2 in source pixels. If there are none, `box_status` says why."""
        return self.evidence.boxes()[0] if self.evidence else np.empty((0, 4), np.float32)

    @property
    def box_reply(self) -> str | None:
        query = self._evidence and self._evidence.row.box_query
        return query.reply if query else None


class Store(Mapping[str, Sample]):
    """A read-only mapping from id to `Sample`. It can be pickled and sent to other processes."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self.path = contents.path
        self.scorer: ScorerSettings = contents.root.scorer.settings
        self.maps: MapSettings = contents.root.maps
        self.scorer_fingerprint = contents.root.scorer_fingerprint
        self.maps_fingerprint = contents.root.maps_fingerprint
        self.identity = contents.root.scorer
        self._rows = {row.id: row for row in contents.complete}
        self.ids = list(self._rows)

    def __repr__(self) -> str:
        return f"<Store {str(self.path)!r}, {len(self):,} of {len(self.contents.catalog.samples):,} samples>"

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[str]:
        return iter(self.ids)

    def __contains__(self, sample_id: object) -> bool:
        return sample_id in self._rows

    def __getitem__(self, sample_id: str) -> Sample:
        if sample_id not in self._rows:
            raise KeyError(f"{self.path.name} has no complete sample {sample_id!r}")
        return Sample(self.contents, self._rows[sample_id])

    @property
    def incomplete(self) -> int:
        """How many of the samples that it lists have failed or are pending."""
        return len(self.contents.catalog.samples) - len(self)

    @property
    def unpaired(self) -> list[str]:
        return [row.id for row in self._rows.values() if not row.target]

    @property
    def shapes(self) -> set[Shape]:
        return set(map(self.contents.stored_shape, self._rows.values()))

    @property
    def extra_names(self) -> dict[str, int]:
        """How many samples have each of the user's own maps."""
        return self.contents.extra_names()

    def extra_fingerprint(self, names: Collection[str]) -> str:
        return fingerprint([[one for one in row.extra if one[0] in names] for row in self._rows.values()])

    @property
    def samples_fingerprint(self) -> str:
        return fingerprint([(row.key, row.reflection) for row in self._rows.values()])

    @property
    def failures(self) -> dict[str, str]:
        """The cause, by id, for each sample that failed."""
        return dict(self.contents.failures)
