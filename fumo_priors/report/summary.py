"""A store's coverage, scores, agreement and flags, from the statistics saved with its maps."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import msgspec
import numpy as np

from ..errors import DamagedStore
from ..priors.agreement import BRIGHTNESS, Cells
from ..priors.patches import label_shares
from ..scorers.registry import kind_of
from ..store.arrays import read_logits
from ..store.contents import Contents
from ..store.location import bytes_below
from ..store.prune import Unused
from ..store.records import FORMAT, SCORE_BINS
from ..store.snapshot import is_committed
from .survey import Survey
from .verdict import verdict

_NARROW_SPREAD = 0.3  # In score; a tenth of the intensity's range.
_NO_AGREEMENT = 0.1
_ENOUGH_PAIRS = 10
_PARTS_FOR_SHARE = 64
_MOST_SOURCES = 100


def summarise(survey: Survey) -> dict[str, Any]:
    contents, root, rows = survey.contents, survey.contents.root, survey.rows
    samples, pairs = len(contents.catalog.samples), sum(bool(row.target) for row in rows)
    with ThreadPoolExecutor(1) as pool:  # Ranking is mostly sorting, which leaves Python free for the rest.
        agreement = pool.submit(_agreement, survey) if pairs else None
        failures, unused = contents.failures, Unused(contents)
        flags = [(index, flag) for index, some in survey.flags.items() for flag in some]
    shifts = {rows[index].id: survey.statistics[index].shift for index, flag in flags if flag.kind == "shifted"}
    summary = {
        "store": str(contents.path),
        "format": FORMAT if is_committed(contents.folders["images"]) or not contents.map_parts else 1,
        "samples": samples,
        "complete": len(rows),
        "failed": len(failures),
        "pending": contents.pending,
        "pairs": pairs,
        "failures": [{"id": sample_id, "cause": cause} for sample_id, cause in failures.items()],
        "damaged": list(contents.damage.values()),
        "sources": [source.origin for source in contents.catalog.sources],
        "scorer": msgspec.to_builtins(root.scorer.settings) | {"fingerprint": root.scorer_fingerprint},
        "maps": msgspec.to_builtins(root.maps) | {"fingerprint": root.maps_fingerprint},
        "extra": contents.extra_names(),
        "bytes": bytes_below(contents.path),
        "other_maps": {f"{folder.parent.name}/{folder.name}": size for folder, size in unused.folders.items()},
        "prunable_bytes": unused.bytes,
        "scores": _scores(survey, pairs) if rows else None,
        "label_share": _label_share(contents),
        "boxes": dict(Counter(one.box_status for one in survey.statistics)),
        "agreement": agreement and agreement.result(),
        "flags": [{"id": rows[index].id, "kind": flag.kind, "why": flag.why} for index, flag in flags],
        "unchecked": len(survey.unchecked),
        "duplicates": _duplicates(survey),
        "repeats": len(contents.catalog.repeats),
        "shifted": [{"id": sample_id, "x": shift[0], "y": shift[1]} for sample_id, shift in shifts.items() if shift],
    }
    for other, overlap in survey.overlaps:
        summary["against"] = str(other.path)
        summary["overlap"] = [{"id": ours, "other": one.other} for ours, one in overlap.items()]
    return summary | {"verdict": verdict(summary)}


def _agreement(survey: Survey) -> dict[str, Any]:
    def figures(cells: Cells) -> dict[str, Any]:
        return asdict(cells.agreement()) | {"brightness": asdict(cells.agreement(BRIGHTNESS))}

    scenes, by_source = survey.scenes, {}
    sources = np.array([row.source if row.target else -1 for row in survey.rows])
    for source, count in Counter(sources[sources >= 0].tolist()).most_common(_MOST_SOURCES):
        members = np.flatnonzero(sources == source)
        is_all = count == np.count_nonzero(sources >= 0)
        cells = (
            survey.cells if is_all else Cells([survey.pair_cells[n] for n in members], survey.has_reflection[members])
        )
        by_source[survey.source_names[source]] = {"pairs": count} | figures(cells)
    lead = survey.cells.pooled(scenes).minus(survey.cells.pooled(scenes, BRIGHTNESS))
    return figures(survey.cells) | {"scenes": len(lead.pulls), "lead_interval": lead.interval(), "by_source": by_source}


def _scores(survey: Survey, pairs: int) -> dict[str, Any]:
    table = np.array([(s.lowest_score, s.mean_score, s.highest_score, s.mean_intensity) for s in survey.statistics])
    lowest, mean, highest, intensity = table.T
    counts = np.frombuffer(b"".join(s.score_counts for s in survey.statistics), "<u4").reshape(-1, SCORE_BINS)
    low, high = np.quantile(lowest, 0.05), np.quantile(highest, 0.95)
    pooled = survey.cells.agreement().pooled
    if counts.sum() > 1 and high - low < _NARROW_SPREAD:
        why = f"nearly every patch scores between {low:.2f} and {high:.2f} on a scale of 1 to 5"
    elif pairs >= _ENOUGH_PAIRS and survey.has_reflection.any() and (pooled or 0) < _NO_AGREEMENT:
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


def _duplicates(survey: Survey) -> list[list[str]]:
    rows, firsts = survey.rows, {index: copies[0] for copies in survey.duplicate_sets for index in copies}
    groups = {copies[0]: [rows[index].id for index in copies] for copies in survey.duplicate_sets}
    if repeats := survey.contents.catalog.repeats:  # The store lists them once, but their source has them twice.
        places = {(row.source, row.pair): index for index, row in enumerate(rows)}
        for row in repeats:
            if (twin := places.get((row.source, row.pair))) is not None:
                groups.setdefault(firsts.get(twin, twin), [rows[twin].id]).append(row.id)
    return list(groups.values())


def _label_share(contents: Contents) -> dict[str, float] | None:
    """Over the patches of up to `_PARTS_FOR_SHARE` evidence parts. Only a language model could say anything else."""
    if not kind_of(contents.root.scorer).reads_prompts or not contents.evidence:
        return None
    parts = sorted({(located.part, located.checksum) for located in contents.evidence.values()})
    shares = [np.empty(0)]
    for part in parts[:: -(-len(parts) // _PARTS_FOR_SHARE)]:
        with suppress(DamagedStore):  # `--verify` reports it.
            shares.append(label_shares(read_logits(*part)))
    every = np.concatenate(shares)
    return {"mean": round(float(every.mean()), 4), "min": round(float(every.min()), 4)} if len(every) else None
