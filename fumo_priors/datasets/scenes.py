"""Which samples show the same scene. Holding out, `inspect --against` and `train --validate` all ask here."""

import base64
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ..store.contents import Contents, read_files
from ..store.records import SIGNATURE_SIDE
from ..store.statistics import signature
from .duplicates import components, same_picture_labels
from .roles import folded


class Shown(NamedTuple):
    """What one sample shows."""

    id: str
    pictures: list[tuple[str, bytes]]  # The hash and the signature of its mixed image, and of its target.
    group: str
    cut_from: str  # What `origin_mark` gives for the photo that a synthetic pair's scene came from.
    folder: str = ""  # The folder that the group is named after, if there is one.


class Overlap(NamedTuple):
    other: str  # An id on the other side.
    why: str


def origin_mark(content: str, image: np.ndarray) -> str:
    """For a photo with this hash and these (H, W, 3) uint8 pixels."""
    return f"{content}:{base64.b64encode(signature(image)).decode()}"


def shown_in(contents: Contents) -> list[Shown]:
    """Of a store's complete samples, in order."""
    has_folders = any(row.group and not row.cut_from for row in contents.complete)
    paths = {file.hash: path for path, file in read_files(contents.path).items()} if has_folders else {}
    shown = []
    for row in contents.complete:
        statistics = contents.statistics(row)
        pictures = [(row.mixed, statistics.signature), (row.target, statistics.target_signature)]
        folder = paths.get(row.mixed, "").rpartition(f"/{row.group}/")[0] if row.group else ""
        shown.append(Shown(row.id, pictures[: 1 + bool(row.target)], row.group, row.cut_from, folder))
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
    by_group: dict[str, dict[str, Shown]] = defaultdict(dict)
    for one in theirs:
        by_group[folded(one.group)][one.cut_from or one.folder] = one
    found = {}
    for one, some in zip(ours, marks, strict=False):
        # Any two datasets may share names, so a name counts unless it is known to stand for two different things.
        namesakes, meant = by_group[folded(one.group)] if one.group else {}, one.cut_from or one.folder
        if other := next((by_picture[mark] for mark in some if mark in by_picture), None):
            why = "made from the same photo" if one.cut_from or other.cut_from else "the same picture"
            found[one.id] = Overlap(other.id, why)
        elif other := namesakes.get(meant) or namesakes.get("") if meant else next(iter(namesakes.values()), None):
            found[one.id] = Overlap(other.id, f"the same scene, {one.group}")
    return found


def _picture_marks(samples: Sequence[Shown]) -> list[list[Hashable]]:
    """For each sample, values that are equal where two pictures are the same, also after resizing."""
    pictures = [dict([*sample.pictures, *_origin(sample.cut_from)]) for sample in samples]
    signatures = {content: looks for some in pictures for content, looks in some.items()}
    labels = same_picture_labels(list(signatures.values()), list(signatures)).tolist()
    label_of = dict(zip(signatures, labels, strict=True))
    return [[label_of[content] for content in some] for some in pictures]


def _origin(mark: str) -> list[tuple[str, bytes]]:
    """A manifest may have any text there. It then matches only itself."""
    parts = re.fullmatch(r"(\w+):([A-Za-z0-9+/]{86}==)", mark)
    return [(parts[1], base64.b64decode(parts[2])) if parts else (mark, bytes(SIGNATURE_SIDE**2))] if mark else []
