"""A store's coverage, scores, agreement and flags, from the statistics saved with its maps."""

import math
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ..datasets.duplicates import same_picture_labels
from ..datasets.scenes import find_overlap, shown_in
from ..errors import DamagedStore
from ..priors.agreement import agreements
from ..priors.patches import label_shares
from ..scorers.registry import kind_of
from ..store.contents import Contents
from ..store.location import files_below, subfolders
from ..store.records import FORMAT, SCORE_BINS

_NARROW_SPREAD = 0.3  # In score; a tenth of the intensity's range.
_NO_AGREEMENT = 0.1
_ENOUGH_PAIRS = 10
_PARTS_FOR_SHARE = 64
_SHIFT_PIXELS = 0.75  # At short side 768, or in source pixels for smaller photos.


class Survey:
    """The complete samples of a store with what is known about each, in the catalog's order."""

    def __init__(self, contents: Contents, against: Contents | None = None) -> None:
        self.contents = contents
        self.against = against
        self.rows = contents.complete
        self.statistics = [contents.maps[row.key].row.statistics for row in self.rows]
        self.agreement, self.brightness, self.agreement_by_sample = agreements([s.cells for s in self.statistics])
        self.duplicates = self._duplicates()
        self.shifted = {
            row.id: one.shift
            for row, one in zip(self.rows, self.statistics, strict=True)
            if one.shift and math.hypot(*one.shift) >= _SHIFT_PIXELS * max(1, min(row.shape) / 768)
        }
        self.overlap = find_overlap(shown_in(contents), shown_in(against)) if against else {}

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
            "label_share": _label_share(contents),
            "boxes": dict(Counter(one.box_status for one in self.statistics)),
            "agreement": asdict(self.agreement) | {"brightness": asdict(self.brightness)} if pairs else None,
            "duplicates": self.duplicates,
            "repeats": len(contents.catalog.repeats),
            "shifted": [{"id": sample_id, "x": x, "y": y} for sample_id, (x, y) in self.shifted.items()],
        }
        if self.against:
            summary["against"] = str(self.against.path)
            summary["overlap"] = [{"id": ours, "other": one.other} for ours, one in self.overlap.items()]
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
                flags.append(f"also in the other store, as {self.overlap[row.id].other}")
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
        groups: dict[int, list[str]] = defaultdict(list)
        for index in np.flatnonzero(np.bincount(labels)[labels] > 1):
            groups[labels[index]].append(self.rows[index].id)
        if repeats := self.contents.catalog.repeats:  # The store lists them once, but their source has them twice.
            places = {(row.source, row.pair): index for index, row in enumerate(self.rows)}
            for row in repeats:
                if (twin := places.get((row.source, row.pair))) is not None:
                    groups.setdefault(labels[twin], [self.rows[twin].id]).append(row.id)
        return list(groups.values())


def _label_share(contents: Contents) -> dict[str, float] | None:
    """Over the patches of up to `_PARTS_FOR_SHARE` evidence parts. Only a language model could say anything else."""
    if not kind_of(contents.root.scorer).reads_prompts or not contents.evidence:
        return None
    from ..store.arrays import read_logits

    parts = sorted({(located.part, located.place) for located in contents.evidence.values()})
    shares = [np.empty(0)]
    for part in parts[:: -(-len(parts) // _PARTS_FOR_SHARE)]:
        with suppress(DamagedStore):  # `--verify` reports it.
            shares.append(label_shares(read_logits(*part)))
    every = np.concatenate(shares)
    return {"mean": round(float(every.mean()), 4), "min": round(float(every.min()), 4)} if len(every) else None


def _bytes_below(folder: Path) -> int:
    return sum(file.size for file in files_below(folder).values())
