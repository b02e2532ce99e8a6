"""Every split: the halves that a dataset was published in, and holding out whole scenes."""

import hashlib
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence

from ..errors import FumoError
from .manifest import Entry, Half
from .roles import without_role, words

REAL_TEST_IDS = {3, 4, 9, 12, 15, 22, 23, 25, 29, 39, 46, 47, 58, 86, 87, 89, 93, 103, 107, 110}
_REAL_IDS = set(range(111))
_HALF_OF: dict[str, Half] = dict.fromkeys(("train", "training"), "train")
_HALF_OF |= dict.fromkeys(("test", "testing", "val", "valid", "validation"), "test")


def mark_halves(entries: list[Entry]) -> None:
    """Set each entry's `half`, where a folder holds both the training and the test pairs of a dataset."""
    by_folder = defaultdict(list)
    for entry in entries:
        by_folder[entry.mixed.rpartition("/")[0]].append(entry)
    for folder, members in by_folder.items():
        names = [entry.mixed[len(folder) + 1 :].rpartition(".")[0] for entry in members]
        is_paired = any(entry.target for entry in members)
        if (is_paired or without_role(posixpath.basename(folder))[1]) and _is_real(names):
            for entry, name in zip(members, names, strict=True):
                number = re.search(r"\d+", name)  # So that `3 copy` goes with `3`.
                entry.half = "test" if number and int(number[0]) in REAL_TEST_IDS else "train"
        elif is_paired:
            half = _half_named_in(posixpath.dirname(members[0].id))
            for entry in members:
                entry.half = half
    if not {"train", "test"} <= {entry.half for entry in entries}:
        for entry in entries:
            entry.half = None


def _half_named_in(folder: str) -> Half | None:
    if folder.lower().endswith("natural_i"):  # Nature's training half.
        return "train"
    return next((_HALF_OF[word] for word in reversed(words(folder)) if word in _HALF_OF), None)


def _is_real(names: list[str]) -> bool:
    """Whether these are plainly the Real dataset's names, 1 to 110, give or take stray and missing files."""
    numbers = {int(name) for name in names if re.fullmatch(r"0|[1-9]\d{0,8}", name, re.ASCII)}
    inside, last = numbers & _REAL_IDS, max(numbers, default=0)
    # Any dataset may be numbered from 1, but then it stops at another number.
    stops_elsewhere = {111, 112, 113} <= numbers or last < 107
    is_mostly_there = len(inside & REAL_TEST_IDS) >= 17 or len(inside - REAL_TEST_IDS) >= 80
    return is_mostly_there and not stops_elsewhere and 4 * (len(names) - len(inside)) <= len(inside)


def hold_out(scenes: Sequence[int], fraction: float, seed: int) -> set[int]:
    """Indices of about `fraction` of the samples, in whole scenes. `scenes` has each sample's label."""
    if not 0 < fraction < 1:
        raise FumoError(f"The held-out fraction must lie between 0 and 1, not {fraction}.")
    members = defaultdict(list)
    for index, scene in enumerate(scenes):
        members[scene].append(index)
    if len(members) < 2:
        raise FumoError("All samples show one scene, so none can be held out.")
    wanted, chosen = fraction * len(scenes), set[int]()
    for scene in sorted(members, key=lambda scene: hashlib.sha256(f"{seed} {scene}".encode()).digest()):
        size = len(members[scene])
        if len(chosen) + size / 2 <= wanted and len(chosen) + size < len(scenes):
            chosen.update(members[scene])
    smallest = min(members.values(), key=len)
    return chosen or set(smallest)
