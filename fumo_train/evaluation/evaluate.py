"""`evaluate`: any methods' outputs against the truth, beside the untouched input."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from fumo_priors import FumoError
from fumo_priors.interface import BadInput, expanded, progress_bar, replaceable, thread_count
from fumo_priors.interface.datasets import Source

from .benchmarks import Item, distinct_names, list_items, refuse
from .differences import differences
from .figure import is_figure, named_places, write_figure
from .metrics import INPUT, METRICS, NEED_NO_TARGET
from .outputs import PLAIN
from .scoring import Protocol, Scores


def evaluate(
    outputs: str | Path | Sequence[str | Path],
    truth: Source | Sequence[Source] = (),
    *,
    protocol: str = "rgb",
    metrics: Sequence[str] = (),
    size: int | str | None = None,
    pattern: str | Sequence[str] = PLAIN,
    names: Sequence[str] = (),
    figure: str | Path | None = None,
    photos: Sequence[str] = (),
) -> dict[str, Any]:
    """The scores that `fumo evaluate --json` prints (docs/evaluation.md). The arguments are its options.

    One folder gives that method's record. A list of folders gives their records by name, under `methods`. Unless every
    photo has an output of the right size, this raises `FumoError`: a mean over fewer images compares with nothing.
    """
    rules = Protocol(protocol, size, metrics)
    folders = [expanded(one).resolve() for one in _as_list(outputs)]
    if not folders:
        raise FumoError("Name at least one folder of outputs.")
    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise FumoError(f"{missing[0]} is not a folder of outputs.")
    is_one = isinstance(outputs, str | Path)
    labels, patterns = _labels(folders, names or ["output"] * is_one), _as_list(pattern)
    if len(patterns) not in (1, len(folders)):
        raise FumoError(f"Give --pattern once for all methods, or once for each of the {len(folders)}.")
    if photos and not figure:
        raise FumoError("--photo can have no effect without --figure. Leave it out.")
    figure = figure and replaceable(figure, (".png",), is_figure)
    items = list_items(folders, patterns * (len(folders) // len(patterns)), _as_list(truth))
    _require_metrics_for(items, rules.learned)
    places = named_places(items, photos)

    scores = _score(items, labels, rules)
    if figure:
        write_figure(Path(figure), items, places, scores, rules)
    header = {"protocol": protocol, "size": rules.size}
    records = {label: header | _record(items, scores[label], scores.get(INPUT)) for label in labels}
    compared = {"differences": differences(items, scores)}
    if is_one:
        return records[labels[0]] | {"name": labels[0]} | compared
    return header | {"methods": records} | compared


def _as_list(some: Any) -> list[Any]:
    return list(some) if isinstance(some, Sequence) and not isinstance(some, str) else [some]


def _labels(folders: list[Path], names: Sequence[str]) -> list[str]:
    labels = list(names) or [f"{name}/" if name == INPUT else name for name in distinct_names(folders)]
    if len({*labels, INPUT}) != len(folders) + 1 or len(labels) != len(folders):
        raise FumoError(f"Each folder of outputs must be given once, and any --name once for each, other than {INPUT}.")
    return labels


def _require_metrics_for(items: list[Item], learned: list[str]) -> None:
    if (wild := next((item for item in items if not item.target), None)) and not NEED_NO_TARGET & set(learned):
        raise FumoError(
            f"{wild.id} has no target. Name the pairs with --truth, or give --metrics clipiqa,musiq, which need none."
        )
    if (idle := set(learned) - NEED_NO_TARGET) and not any(item.target for item in items):
        raise FumoError(f"{min(idle)} needs targets, and these photos have none.")


def _score(items: list[Item], labels: list[str], rules: Protocol) -> dict[str, list[Scores]]:
    """By method, with the input first if it is known."""
    rules.load()
    with ThreadPoolExecutor(1 if rules.learned else thread_count()) as pool:
        results = list(progress_bar("Scoring", len(items), over=pool.map(rules.score, items)))
    refuse({item.id: str(one) for item, one in zip(items, results, strict=True) if isinstance(one, BadInput)})
    inputs = {INPUT: [one[0] for one in results]} if items[0].mixed else {}
    return inputs | {label: [one[1][place] for one in results] for place, label in enumerate(labels)}


def _record(items: list[Item], ours: list[Scores], inputs: list[Scores] | None) -> dict[str, Any]:
    images, by_dataset = [], defaultdict(list)
    for item, scores, theirs in zip(items, ours, inputs or [{}] * len(items), strict=True):
        images.append({"id": item.id, "dataset": item.dataset} | scores | {INPUT: _means([theirs])})
        by_dataset[item.dataset].append(images[-1])
    datasets = {name: _summary(members) for name, members in by_dataset.items()}
    return _summary(images) | {"datasets": datasets, "images": images}


def _summary(images: list[dict[str, Any]]) -> dict[str, Any]:
    counts = {"count": len(images), "capped": sum(image["capped"] for image in images)}
    return counts | _means(images) | {INPUT: _means([image[INPUT] for image in images])}


def _means(rows: list[Scores]) -> dict[str, float]:
    values = {name: [row[name] for row in rows if name in row] for name in METRICS}
    return {name: float(np.mean(some)) for name, some in values.items() if some}
