"""What can be wrong with a sample, how that is told from its statistics, and what to do about it."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..settings import Shape
from ..store.arrays import checksum
from ..store.contents import Contents
from ..store.records import SampleRow, Statistics


class FlagKind(NamedTuple):
    noun: str  # What is counted,
    rest: str  # and what the headline says of it.
    advice: str


KINDS = {
    "duplicate": FlagKind("spare duplicate", "", "Drop them. One of each set is not flagged, and stays."),
    "overlap": FlagKind(
        "sample", "also in another store", "Drop them from training, or they will flatter your scores."
    ),
    "other-scene": FlagKind(
        "pair", "whose target shows another scene", "Check how the files were paired, or drop them."
    ),
    "turned": FlagKind("pair", "whose target is turned or mirrored", "Save the target upright, or drop them."),
    "swapped": FlagKind("pair", "with photo and target swapped", "Exchange the two files, or drop them."),
    "no-difference": FlagKind(
        "pair", "with no difference", "Drop them. If they are meant to be clean, give curate --keep no-difference."
    ),
    "shifted": FlagKind(
        "pair", "whose target is shifted", "Give curate --align to move the targets back, or drop them."
    ),
}
_SHIFT_PIXELS = 0.75  # At short side 768, or in source pixels for smaller photos.
_SHIFT_NOISE = 0.25  # In the pixels that it was measured on, of which the short side has up to 256.
_NO_DIFFERENCE = 1.5  # In grey levels.
_NO_MATCH, _SOME_DETAIL = 0.07, 0.05
_SWAPPED, _CLEAR_LIFT = -0.05, 0.08
_TURNS = {2: "mirrored", 3: "turned by 180°", 4: "upside down", 6: "turned by 90°", 8: "turned by 90°"}


class Flag(NamedTuple):
    kind: str
    why: str


def pair_flag(contents: Contents, row: SampleRow, statistics: Statistics) -> Flag | None:
    """The first that applies, since each makes the later measures meaningless."""
    if (pair := statistics.pair) and pair.turn:
        return Flag("turned", f"the target is {_TURNS.get(pair.turn, 'turned and mirrored')}")
    if pair and pair.match < _NO_MATCH and pair.detail > _SOME_DETAIL:
        return Flag("other-scene", "the target's edges are not in the photo")
    if shows_no_difference(row, statistics):
        return (
            None if has_blank_layer(contents, row) else Flag("no-difference", "the photo and the target are the same")
        )
    is_shifted = statistics.shift and _is_shifted(statistics.shift, contents, row)
    # A shorter exposure weakens a target's edges too, and so does the resampling of a shifted one.
    if pair and pair.lift + 2 * pair.fading < _SWAPPED and pair.lift < (_SWAPPED if is_shifted else _CLEAR_LIFT):
        return Flag("swapped", "the target is more veiled than the photo")
    if is_shifted and statistics.shift:
        return Flag("shifted", "the target is off by ({:g}, {:g}) px".format(*statistics.shift))
    return None


def shows_no_difference(row: SampleRow, statistics: Statistics) -> bool:
    return statistics.pair.difference < _NO_DIFFERENCE if statistics.pair else row.mixed == row.target


def has_blank_layer(contents: Contents, row: SampleRow) -> bool:
    """Whether its reflection layer says that it has none."""
    return bool(row.reflection) and (layer := contents.shelves["images"][row.reflection]).checksum == _blank(
        layer.shape
    )


def spare_copies(
    sets: Sequence[Sequence[int]], rows: Sequence[SampleRow], is_out: Callable[[int], object]
) -> Iterator[tuple[int, Flag]]:
    """All but the best of each set of duplicates: one that stays anyway, has a target, and is the largest."""
    for copies in sets:
        kept = min(copies, key=lambda one: (bool(is_out(one)), not rows[one].target, -math.prod(rows[one].shape)))
        yield from ((index, Flag("duplicate", f"duplicate of {rows[kept].id}")) for index in copies if index != kept)


def _is_shifted(shift: tuple[float, float], contents: Contents, row: SampleRow) -> bool:
    if (length := math.hypot(*shift)) < _SHIFT_PIXELS * max(1, min(row.shape) / 768):
        return False
    return length >= _SHIFT_NOISE * min(row.shape) / min(256, *contents.stored_shape(row))


@functools.cache
def _blank(shape: Shape) -> int:
    return checksum(np.zeros((*shape, 3), np.uint8))
