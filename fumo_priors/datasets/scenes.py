"""Which samples show the same scene. Holding out, `inspect --against` and `train --validate` all ask here."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ..store.contents import Contents
from .duplicates import components, same_picture_labels
from .roles import folded


class Shown(NamedTuple):
    """What one sample shows."""

    id: str
    pictures: list[tuple[str, bytes]]  # The hash and the signature of its mixed image, and of its target.
    group: str
    cut_from: str  # The hash of the photo that a synthetic pair's scene came from.


class Overlap(NamedTuple):
    other: str  # An id on the other side.
    why: str


def shown_in(contents: Contents) -> list[Shown]:
    """Of a store's complete samples, in order."""
    shown = []
    for row in contents.complete:
        statistics = contents.maps[row.key].row.statistics
        pictures = [(row.mixed, statistics.signature), (row.target, statistics.target_signature)]
        shown.append(Shown(row.id, pictures[: 1 + bool(row.target)], row.group, row.cut_from))
    return shown


def scene_labels(samples: Sequence[Shown]) -> list[int]:
    """For each sample, the index of the first one that it is linked with, directly or through others."""
    first_with: dict[Hashable, int] = {}
    links = [
        (index, first_with.setdefault(mark, index))
        for index, (sample, marks) in enumerate(zip(samples, _picture_marks(samples), strict=True))
        for mark in [*marks, *([("group", folded(sample.group))] if sample.group else [])]
    ]
    return list(components(len(samples), np.array(links, int).reshape(-1, 2).T).tolist())


def find_overlap(ours: Sequence[Shown], theirs: Sequence[Shown]) -> dict[str, Overlap]:
    """By id, each of `ours` that shares a picture, in either role, or a scene with one of `theirs`."""
    marks = _picture_marks([*ours, *theirs])
    by_picture = {mark: one for one, some in zip(theirs, marks[len(ours) :], strict=True) for mark in some}
    by_group = {(folded(one.group), bool(one.cut_from)): one for one in theirs if one.group}
    found = {}
    for one, some in zip(ours, marks, strict=False):
        # Two synthetic pairs are judged by their photos' contents, as any two folders may share names.
        groups = [(folded(one.group), synthetic) for synthetic in ([False] if one.cut_from else [False, True])]
        if other := next((by_picture[mark] for mark in some if mark in by_picture), None):
            why = "made from the same photo" if one.cut_from or other.cut_from else "the same picture"
            found[one.id] = Overlap(other.id, why)
        elif other := next((by_group[group] for group in groups if group in by_group), None):
            found[one.id] = Overlap(other.id, f"the same scene, {one.group}")
    return found


def _picture_marks(samples: Sequence[Shown]) -> list[list[Hashable]]:
    """For each sample, values that are equal where two pictures are the same, also after resizing."""
    signatures = dict(picture for sample in samples for picture in sample.pictures)
    labels = same_picture_labels(list(signatures.values()), list(signatures)).tolist()
    label_of: dict[str, Hashable] = dict(zip(signatures, labels, strict=True))
    return [
        [label_of.get(content, content) for content in (*dict(sample.pictures), sample.cut_from) if content]
        for sample in samples
    ]
