"""A store's coverage, scores, agreement and flags, from the statistics saved with its maps."""

import math
from collections import Counter, defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ..store.contents import Contents
from ..store.location import files_below, subfolders
from ..store.records import FORMAT, SCORE_BINS, SampleRow, Statistics
from .agreement import agreements
from .duplicates import same_picture_labels

_NARROW_SPREAD = 0.3  # In score; a tenth of the intensity's range.
_NO_AGREEMENT = 0.1
_ENOUGH_PAIRS = 10
_SHIFT_PIXELS = 0.75  # At short side 768, or in source pixels for smaller photos.


class Survey:
    """The complete samples of a store with what is known about each, in the catalog's order."""

    def __init__(self, contents: Contents, against: Contents | None = None) -> None:
        self.contents = contents
        self.against = against
        self.rows = contents.complete
        self.statistics = _statistics(contents)
        self.agreement, self.brightness, self.agreement_by_sample = agreements([s.cells for s in self.statistics])
        self.duplicates = self._duplicates()
        self.shifted = {
            row.id: one.shift
            for row, one in zip(self.rows, self.statistics, strict=True)
            if one.shift and math.hypot(*one.shift) >= _SHIFT_PIXELS * max(1, min(row.shape) / 768)
        }
        self.overlap = self._overlap(against) if against else {}

    def summary(self) -> dict[str, Any]:
        contents, root = self.contents, self.contents.root
        failures = contents.failures()
        samples, pairs = len(contents.catalog.samples), sum(bool(row.target) for row in self.rows)
        summary = {
            "store": str(contents.path),
            "format": FORMAT,
            "samples": samples,
            "complete": len(self.rows),
            "failed": len(failures),
            "pending": samples - len(self.rows) - len(failures),
            "pairs": pairs,
            "failures": [{"id": sample_id, "cause": cause} for sample_id, cause in failures.items()],
            "damaged": list(contents.damage.values()),
            "sources": [source.origin for source in contents.catalog.sources],
            "scorer": msgspec.to_builtins(root.scorer.settings) | {"fingerprint": root.scorer_fingerprint},
            "maps": msgspec.to_builtins(root.maps) | {"fingerprint": root.maps_fingerprint},
            "bytes": _bytes_below(contents.path),
            "other_maps": {
                f"maps/{folder.name}": _bytes_below(folder)
                for folder in subfolders(contents.path / "maps")
                if folder != contents.maps_folder
            },
            "scores": self._scores(pairs) if self.rows else None,
            "boxes": dict(Counter(one.box_status for one in self.statistics)),
            "agreement": asdict(self.agreement) | {"brightness": asdict(self.brightness)} if pairs else None,
            "duplicates": self.duplicates,
            "shifted": [{"id": sample_id, "x": x, "y": y} for sample_id, (x, y) in self.shifted.items()],
        }
        if self.against:
            summary["against"] = str(self.against.path)
            summary["overlap"] = [{"id": ours, "other": theirs} for ours, theirs in self.overlap.items()]
        return summary

    def describe(self, indices: list[int] | range) -> list[dict[str, Any]]:
        """One record for each of these samples."""
        copies = {one: group[group[0] == one] for group in self.duplicates for one in group}
        records = []
        for index in indices:
            row, statistics = self.rows[index], self.statistics[index]
            flags = []
            if row.id in copies:
                flags.append(f"duplicate of {copies[row.id]}")
            if row.id in self.shifted:
                flags.append("target shifted by ({:g}, {:g}) px".format(*self.shifted[row.id]))
            if row.id in self.overlap:
                flags.append(f"also in the other store, as {self.overlap[row.id]}")
            agreement = float(self.agreement_by_sample[index])
            records.append(
                {
                    "id": row.id,
                    "source_size": row.shape[::-1],
                    "intensity": statistics.mean_intensity,
                    "agreement": None if math.isnan(agreement) else round(agreement, 3),
                    "box_count": statistics.box_count,
                    "box_status": statistics.box_status,
                    "flags": flags,
                }
            )
        return records

    def _scores(self, pairs: int) -> dict[str, Any]:
        table = np.array([(s.lowest_score, s.mean_score, s.highest_score, s.mean_intensity) for s in self.statistics])
        lowest, mean, highest, intensity = table.T
        counts = np.frombuffer(b"".join(s.score_counts for s in self.statistics), "<u4").reshape(-1, SCORE_BINS)
        low, high = np.quantile(lowest, 0.05), np.quantile(highest, 0.95)
        pooled = self.agreement.pooled
        if counts.sum() > 1 and high - low < _NARROW_SPREAD:
            why = f"nearly every patch scores between {low:.2f} and {high:.2f} on a scale of 1 to 5"
        elif pairs >= _ENOUGH_PAIRS and (pooled or 0) < _NO_AGREEMENT:
            why = f"its intensity does not follow the true reflection (agreement {pooled or 0:.2f})"
        else:
            why = None
        return {
            "min": float(lowest.min()),
            "mean": round(float(np.average(mean, weights=counts.sum(axis=1))), 4),
            "max": float(highest.max()),
            "histogram": counts.sum(axis=0).tolist(),
            "mean_intensity": round(float(intensity.mean()), 4),
            "uninformative": why,
        }

    def _duplicates(self) -> list[list[str]]:
        labels = same_picture_labels([s.signature for s in self.statistics], [row.mixed for row in self.rows])
        groups = defaultdict(list)
        for index in np.flatnonzero(np.bincount(labels)[labels] > 1):
            groups[labels[index]].append(self.rows[index].id)
        return list(groups.values())

    def _overlap(self, other: Contents) -> dict[str, str]:
        """For each sample whose photo or target is also in `other`, in either role, an id there."""
        ours, theirs = _pictures(self.rows, self.statistics), _pictures(other.complete, _statistics(other))
        both = ours + theirs
        labels = same_picture_labels([one[2] for one in both], [one[1] for one in both]).tolist()
        their_ids = {label: one[0] for label, one in zip(labels[len(ours) :], theirs, strict=True)}
        return {one[0]: their_ids[label] for label, one in zip(labels, ours, strict=False) if label in their_ids}


def _statistics(contents: Contents) -> list[Statistics]:
    return [contents.maps[row.key].row.statistics for row in contents.complete]


def _pictures(rows: list[SampleRow], statistics: list[Statistics]) -> list[tuple[str, str, bytes]]:
    """(id, hash, signature) of each target and mixed image."""
    return [
        (row.id, content, signature)
        for row, one in zip(rows, statistics, strict=True)
        for content, signature in ((row.target, one.target_signature), (row.mixed, one.signature))
        if content
    ]


def _bytes_below(folder: Path) -> int:
    return sum(file.size for file in files_below(folder).values())
