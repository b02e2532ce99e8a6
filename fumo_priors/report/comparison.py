"""`compare_stores`: which scorer, prompt or map settings follow the true reflection best, on the same photos."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import FumoError
from ..priors.agreement import BRIGHTNESS, INTENSITY, LEAST_SCENES, Cells, cell_table, defined_mean, spearman
from ..runtime.files import replaceable
from ..runtime.progress import counted
from ..settings import Tables
from .candidates import Candidate, open_candidates

_PIXELS_TO_TRY, _MOST_TO_TRY = 400_000_000, 2000  # Over all the map settings.
_DIFFERING = 8
_MOST_SOURCES = 20
_NEGLIGIBLE = 0.01


def compare_stores(
    stores: str | Path | Sequence[str | Path],
    *,
    maps: Sequence[str | Path | Tables] = (),
    limit: int | None = None,
    png: str | Path | None = None,
) -> dict[str, Any]:
    """What `fumo compare --json` prints (docs/compare.md). No store is changed.

    Each of `maps` is a settings file, or its tables, to try on each store's evidence. `limit` is the most photos
    to use. `png` draws those on which the priors differ most.
    """
    if png:
        from .sheet import is_sheet, write_comparison

        png = replaceable(png, (".png",), is_sheet)
    if limit is not None and limit < 1:
        raise FumoError(f"--limit must be at least 1, not {limit}.")
    candidates = open_candidates([stores] if isinstance(stores, str | Path) else stores, maps)
    everything, first = _shared(candidates), candidates[0].survey
    places = everything[:, _choose(candidates, everything[0], limit)]  # (candidates, photos), into each one's rows.
    cells = [one.cells(some.tolist(), thorough=bool(maps)) for one, some in zip(candidates, places, strict=True)]
    rows = [first.rows[index] for index in places[0]]
    lengths = np.array([list(map(len, some)) for some in cells])
    # At another size, a photo's sides may round to another number of cells.
    fits = (lengths == lengths[0]).all(axis=0) & (lengths[0] > 0)
    paired = np.flatnonzero(fits & np.array([bool(row.target) for row in rows]))
    names, scenes = [one.name for one in candidates], first.scenes[places[0]]

    def judge(members: np.ndarray) -> dict[str, Any]:
        judged = [Cells([some[n] for n in members], first.has_reflection[places[0, members]]) for some in cells]
        return _judge(dict(zip(names, judged, strict=True)), scenes[members])

    overall, sources = judge(paired), np.array([row.source for row in rows])[paired]
    by_source = {
        first.source_names[source]: overall if count == len(paired) else judge(paired[sources == source])
        for source, count in Counter(sources.tolist()).most_common(_MOST_SOURCES)
    }
    likeness, gaps = _likeness(candidates, places, cells, fits)
    differing = np.argsort(-gaps, kind="stable")[:_DIFFERING]
    result = {
        "candidates": [_describe(one) for one in candidates],
        "shared": everything.shape[1],
        "photos": len(rows),
        **overall,
        "by_source": by_source,
        "likeness": likeness,
        "differ_most": [{"id": rows[n].id, "difference": round(float(gaps[n]), 4)} for n in differing],
    }
    if png:
        write_comparison(candidates, places[:, differing], Path(png))
    return result | _verdict(overall)


def _describe(candidate: Candidate) -> dict[str, Any]:
    contents = candidate.survey.contents
    scorer = {"scorer": contents.root.scorer.settings.model, "scorer_fingerprint": contents.root.scorer_fingerprint}
    return {"name": candidate.name, "store": str(contents.path), "samples": len(candidate.survey.rows)} | scorer


def _shared(candidates: list[Candidate]) -> np.ndarray:
    """(candidates, photos): each one's rows for the samples that all have, known by their contents."""
    found = [{row.pair: index for index, row in reversed(list(enumerate(one.survey.rows)))} for one in candidates]
    if not (pairs := sorted(set(found[0]).intersection(*found[1:]), key=found[0].__getitem__)):
        raise FumoError("These stores have no complete sample in common, with the same photo and the same target.")
    return np.array([[some[pair] for pair in pairs] for some in found])


def _choose(candidates: list[Candidate], indices: np.ndarray, limit: int | None) -> np.ndarray:
    """Trying map settings filters every photo anew, so by default they get as many as take seconds. Pairs first."""
    survey = candidates[0].survey
    if not limit and (tried := sum(bool(one.maps) for one in candidates)):
        pixels = np.mean([math.prod(survey.contents.stored_shape(survey.rows[n])) for n in indices[:1000]])
        limit = max(100, int(min(_MOST_TO_TRY, _PIXELS_TO_TRY / pixels) / tried))
    order = np.random.default_rng(0).random(len(indices)) + [not survey.rows[index].target for index in indices]
    return np.sort(np.argsort(order)[:limit])


def _judge(cells: dict[str, Cells], scenes: np.ndarray) -> dict[str, Any]:
    estimates = {name: one.pooled(scenes) for name, one in cells.items()}
    best = max(estimates, key=lambda name: np.nan_to_num(estimates[name].value, nan=-2))
    comparisons, differences = math.comb(len(cells), 2), []  # The best is picked from all, so all pairs count.
    for name in (name for name in cells if name != best):
        lead = estimates[best].minus(estimates[name])
        value = defined_mean(np.array([lead.value]))
        differences.append({"better": best, "other": name, "lead": value, "interval": lead.interval(comparisons)})
    return {
        "pairs": len(scenes),
        "scenes": len(estimates[best].pulls),
        "agreement": {name: asdict(one.agreement()) for name, one in cells.items()},
        "brightness": asdict(next(iter(cells.values())).agreement(BRIGHTNESS)),
        "differences": differences,
    }


def _likeness(
    candidates: list[Candidate], places: np.ndarray, cells: list[list[bytes]], fits: np.ndarray
) -> tuple[list[dict[str, Any]], np.ndarray]:
    """For each two candidates, and (photos,) the mean gap between the two that lie furthest apart."""
    values, counts = [], np.array([len(one) // 12 for one in itertools.compress(cells[0], fits)], int)
    for candidate, indices, some in zip(candidates, places, cells, strict=True):
        means = [candidate.survey.statistics[index].mean_intensity for index in indices[~fits]]
        values.append(np.r_[cell_table(list(itertools.compress(some, fits)))[:, INTENSITY], means])
    owners = np.r_[np.repeat(np.flatnonzero(fits), counts), np.flatnonzero(~fits)]
    likeness = [
        {
            "names": [candidates[one].name, candidates[other].name],
            "correlation": defined_mean(spearman(values[one], values[other])[None]),
            "mean_difference": defined_mean(np.abs(values[one] - values[other])),
        }
        for one, other in itertools.combinations(range(len(candidates)), 2)
    ]
    return likeness, np.bincount(owners, np.ptp(values, axis=0)) / np.bincount(owners)


def _verdict(judged: dict[str, Any]) -> dict[str, Any]:
    differences, on = judged["differences"], counted(judged["scenes"], "scene")
    best = differences[0]["better"]
    if not judged["pairs"]:
        return {"best": None, "verdict": "The shared photos have no targets, so no prior can be called better."}
    if judged["scenes"] < LEAST_SCENES:
        return {
            "best": None,
            "verdict": f"Too few photos to tell: it takes {LEAST_SCENES} scenes, and these show {on}.",
        }
    if (ours := judged["agreement"][best]["pooled"]) is None:
        return {"best": None, "verdict": "Agreement is undefined, as the priors or the reflections do not vary."}
    rivals = [one for one in differences if one["interval"] and one["interval"][0] <= 0]
    names = " and ".join(one["other"] for one in rivals)
    if not rivals:
        least = min((one["lead"] for one in differences if one["interval"]), default=ours)
        rank = "better" if len(differences) == 1 else "best"
        text = f"{best} is {rank}: its agreement is higher by {least:.3f}, on {on}."
        text += " That is too little to matter." * (least < _NEGLIGIBLE)
    elif all(one["interval"][1] < 2 * _NEGLIGIBLE for one in rivals):
        text = f"{best} and {names} are equally good, to within {2 * _NEGLIGIBLE} on {on}."
    else:
        text = f"Too few photos to tell {best} from {names}: on {on}, its lead may be chance."
    if rivals and (beaten := [one["other"] for one in differences if one not in rivals]):
        text += f" It is clearly better than {' and '.join(beaten)}."
    if ours <= (judged["brightness"]["pooled"] or -1):
        text += " None beats plain brightness."
    return {"best": None if rivals else best, "verdict": text}
