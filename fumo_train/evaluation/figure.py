"""A figure of some photos: the input, each method's output and the truth, labelled and scored."""

from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from fumo_priors import FumoError
from fumo_priors.interface import encode, png_texts, text_chunk, with_chunks, write_whole

from ..inference.naming import without_ending
from .benchmarks import Item
from .grid import Panel, draw_grid
from .metrics import LABELS, LOWER_IS_BETTER, METRICS
from .scoring import Protocol, Scores

_MAKER = "fumo evaluate"
_CHOSEN, _MOST_ROWS, _PANEL_WIDTH = 5, 40, 400


def is_figure(file: IO[bytes]) -> bool:
    return png_texts(file).get("Software") == _MAKER


def named_places(items: Sequence[Item], names: Sequence[str]) -> list[int]:
    """A name is an id, or so much of its end as is needed, with or without the file's ending."""
    if len(names) > _MOST_ROWS:
        raise FumoError(f"A figure holds up to {_MOST_ROWS} photos.")
    places = []
    for name in names:
        spellings = [(item.id, without_ending(item.id)) for item in items]
        found = [n for n, some in enumerate(spellings) if name in some] or [
            n for n, some in enumerate(spellings) if any(one.endswith(f"/{name}") for one in some)
        ]
        if len(found) != 1:
            examples = ", ".join(items[n].id for n in (found or [0])[:3])
            raise FumoError(f"--photo {name} fits {len(found)} photos. Give an id, such as {examples}.")
        places += found
    return places


def write_figure(
    path: Path, items: Sequence[Item], places: list[int], scores: dict[str, list[Scores]], protocol: Protocol
) -> None:
    """`scores` are by column. Without `places`, the rows run evenly from the last method's best photo to its worst."""
    first, last = (list(scores.values())[end] for end in (0, -1))
    if not places:
        gains = [
            _main_score(ours) - (len(scores) > 1) * _main_score(theirs)
            for ours, theirs in zip(last, first, strict=True)
        ]
        ranks = np.unique(np.linspace(0, len(items) - 1, _CHOSEN).round().astype(int))
        places = np.argsort(gains, kind="stable")[::-1][ranks].tolist()
    rows, has_truth = [], any(items[place].target for place in places)
    for place in places:
        truth, mixed, outputs = protocol.images(item := items[place])
        shown = outputs if mixed is None else [mixed, *outputs]
        row = [Panel(image, _caption(some[place])) for image, some in zip(shown, scores.values(), strict=True)]
        row[0] = Panel(row[0].image, row[0].caption, item.id)
        rows.append(row + [Panel(np.full_like(shown[0], 255) if truth is None else truth, "")] * has_truth)
    picture = draw_grid([*scores, *["truth"] * has_truth], rows, _PANEL_WIDTH)
    write_whole(path, with_chunks(encode(picture), [text_chunk("Software", _MAKER)]))


def _main_score(scores: Scores) -> float:
    metric = next(name for name in METRICS if name in scores)
    return -scores[metric] if metric in LOWER_IS_BETTER else scores[metric]


def _caption(scores: Scores) -> str:
    shown = [name for name in METRICS if name in scores][:2]
    return "   ".join(f"{LABELS[name]} {scores[name]:.{METRICS[name]}f}" for name in shown)
