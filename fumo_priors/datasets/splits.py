"""Every split: the halves that a dataset was published in, and holding out whole scenes."""

import hashlib
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence

from ..errors import FumoError
from .manifest import Half, Listing
from .roles import without_role

REAL_TEST_IDS = {3, 4, 9, 12, 15, 22, 23, 25, 29, 39, 46, 47, 58, 86, 87, 89, 93, 103, 107, 110}
_REAL_IDS = set(range(111))
_HALF_OF: dict[str, Half] = dict.fromkeys(("train", "training", "trainset"), "train")
_HALF_OF |= dict.fromkeys(("test", "testing", "testset", "val", "valid", "validation", "valset", "eval"), "test")
_FILLERS = {"set", "data", "dataset", "pairs", "split", "images", "real", "syn", "synthetic"}


def mark_halves(listing: Listing) -> None:
    """Set each entry's `half`, where a folder holds test pairs beside others."""
    entries, by_folder = listing.entries, defaultdict(list)
    for entry in entries:
        by_folder[entry.mixed.rpartition("/")[0]].append(entry)
    for folder, members in by_folder.items():
        names = [entry.mixed[len(folder) + 1 :].rpartition(".")[0] for entry in members]
        is_paired = any(entry.target for entry in members)
        if (is_paired or without_role(posixpath.basename(folder))[1]) and _is_real(names):
            listing.holds_real = True
            for entry, name in zip(members, names, strict=True):
                number = re.search(r"\d+", name)  # So that `3 copy` goes with `3`.
                entry.half = "test" if number and int(number[0]) in REAL_TEST_IDS else "train"
        elif is_paired:
            half = half_named_in(posixpath.dirname(members[0].id))
            for entry in members:
                entry.half = half
    if "test" not in (halves := {entry.half for entry in entries}) or len(halves) == 1:
        for entry in entries:
            entry.half = None


def half_named_in(folder: str) -> Half | None:
    """By the deepest of its names that says so and little else: `val_100` does, and `train station` does not."""
    for name in reversed(folder.split("/")):
        if name.lower() == "natural_i":  # Nature's training half.
            return "train"
        rest = [word for word in without_role(name)[0] if word not in _FILLERS and not word.isdigit()]
        if len(rest) == 1 and rest[0] in _HALF_OF:
            return _HALF_OF[rest[0]]
    return None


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
