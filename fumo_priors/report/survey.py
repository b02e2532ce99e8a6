"""A store's complete samples, with all that their statistics tell about each."""

import math
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
from msgspec.structs import replace

from ..datasets.duplicates import same_picture_labels
from ..datasets.scenes import Overlap, find_overlap, shown_in
from ..images.pairs import measure_pair
from ..priors.agreement import INTENSITY, Cells
from ..runtime.progress import progress_bar
from ..runtime.threads import thread_count
from ..store.catalog import source_names
from ..store.contents import Contents
from ..store.reader import Sample
from ..store.statistics import small_grey
from .flags import Flag, has_blank_layer, pair_flag, shows_no_difference, spare_copies


class Survey:
    """In the catalog's order. `thorough` reads the pairs that format 1 holds, which have not been measured."""

    def __init__(self, contents: Contents, against: Sequence[Contents] = (), thorough: bool = False) -> None:
        self.contents, self.against = contents, against
        self.rows = contents.complete
        self.statistics = list(map(contents.statistics, self.rows))
        self.source_names = source_names(contents.catalog)
        if thorough:
            self._measure_pairs(self.unchecked)

    @property
    def unchecked(self) -> list[int]:
        return [index for index, one in enumerate(self.statistics) if not one.pair and self.rows[index].target]

    @cached_property
    def pair_cells(self) -> list[bytes]:
        return [one.cells if row.target else b"" for row, one in zip(self.rows, self.statistics, strict=True)]

    @cached_property
    def has_reflection(self) -> np.ndarray:
        pairs = zip(self.rows, self.statistics, strict=True)
        return ~np.array([shows_no_difference(*one) or has_blank_layer(self.contents, one[0]) for one in pairs], bool)

    @cached_property
    def cells(self) -> Cells:
        return Cells(self.pair_cells, self.has_reflection)

    @cached_property
    def duplicate_sets(self) -> list[list[int]]:
        labels = same_picture_labels([one.signature for one in self.statistics], [row.mixed for row in self.rows])
        sets = defaultdict(list)
        for index in np.flatnonzero(np.bincount(labels)[labels] > 1).tolist():
            sets[labels[index]].append(index)
        return list(sets.values())

    @cached_property
    def scenes(self) -> np.ndarray:
        """(n,) labels, equal for samples of one group, or with no group and one target, however it was saved.

        `scene_labels` also follows chains of links, which keeps a split safe but would take longer than a summary.
        """
        signatures = [one.target_signature or one.signature for one in self.statistics]
        pictures = same_picture_labels(signatures, [row.target or row.mixed for row in self.rows]).tolist()
        labels: dict[tuple[int, str] | int, int] = {}
        keys = ((row.source, row.group) if row.group else one for row, one in zip(self.rows, pictures, strict=True))
        return np.array([labels.setdefault(key, len(labels)) for key in keys], int)

    @cached_property
    def overlaps(self) -> list[tuple[Contents, dict[str, Overlap]]]:
        ours = shown_in(self.contents) if self.against else []
        return [(other, find_overlap(ours, shown_in(other))) for other in self.against]

    @cached_property
    def faults(self) -> dict[int, list[Flag]]:
        """The flags that do not depend on which other samples stay."""
        found = defaultdict(list)
        for index, (row, statistics) in enumerate(zip(self.rows, self.statistics, strict=True)):
            if row.target and (flag := pair_flag(self.contents, row, statistics)):
                found[index].append(flag)
            for other, overlap in self.overlaps:
                if one := overlap.get(row.id):
                    found[index].append(Flag("overlap", f"also in {other.path.name}, as {one.other} ({one.why})"))
        return dict(found)

    @cached_property
    def flags(self) -> dict[int, list[Flag]]:
        flags = dict(self.faults)
        for index, flag in spare_copies(self.duplicate_sets, self.rows, self.faults.get):
            flags[index] = [*flags.get(index, []), flag]
        return dict(sorted(flags.items()))

    def describe(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """One record for each of these samples."""
        records, agreements = [], self.cells.within[:, INTENSITY].round(3).tolist()
        for index in indices:
            row, statistics = self.rows[index], self.statistics[index]
            records.append(
                {
                    "id": row.id,
                    "source": self.source_names[row.source],
                    "source_size": row.shape[::-1],
                    "intensity": statistics.mean_intensity,
                    "agreement": None if math.isnan(agreements[index]) else agreements[index],
                    "has_reflection": bool(self.has_reflection[index]) if row.target else None,
                    "box_count": statistics.box_count,
                    "box_status": statistics.box_status,
                    "flags": [flag.why for flag in self.flags.get(index, [])],
                }
            )
        return records

    def _measure_pairs(self, indices: list[int]) -> None:
        def measure(index: int) -> None:
            sample = Sample(self.contents, self.rows[index])
            assert sample.target is not None
            pair, shift = measure_pair(small_grey(sample.mixed), small_grey(sample.target), sample.source_shape)
            self.statistics[index] = replace(self.statistics[index], pair=pair, shift=shift)

        with ThreadPoolExecutor(thread_count()) as pool:
            list(progress_bar("Checking", len(indices), "pair", pool.map(measure, indices)))
