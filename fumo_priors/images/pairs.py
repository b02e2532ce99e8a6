"""Measuring whether a photo and its target belong together. Glass adds light and edges, and takes no edge away."""

import cv2
import numpy as np
from msgspec import Struct

from ..settings import Shape
from .pixels import resize, upright

Shift = tuple[float, float]  # The target's (x, y) offset from the photo.

_OVERVIEW_PIXELS = 128 * 128
_WINDOW = 256
_LEAST_SIDE = 24
_NOISE = 1.5  # In grey levels. Weaker detail counts for little.
_BLACK = 30
_GOOD_MATCH = 0.7  # Above it, no other orientation or distant shift is tried.
_CLEARLY_BETTER = 1.3


class PairMeasures(Struct, array_like=True, gc=False):
    difference: float  # The largest mean difference, in grey levels, among 8×8 regions.
    match: float = 1.0  # The correlation of their edges, at the best shift.
    detail: float = 0.0  # From 0 to 1: how many edges the target has to go by.
    turn: int = 0  # If the target matches clearly better in another EXIF orientation, that one.
    lift: float = 0.0  # The logarithm of how much brighter the photo is than the target, where they are darkest.
    fading: float = 0.0  # The logarithm of how much weaker the edges that they share are in the photo.


def measure_pair(mixed: np.ndarray, target: np.ndarray, source_shape: Shape) -> tuple[PairMeasures, Shift | None]:
    """From (H, W) uint8 grey images. The shift is in source pixels, and None unless it is plain to see."""
    factor = max(1, round((mixed.size / _OVERVIEW_PIXELS) ** 0.5))
    height, width = (max(1, side // factor) for side in mixed.shape)
    small = [resize(one[: height * factor, : width * factor], (height, width)) for one in (mixed, target)]
    difference = resize(np.subtract(*small, dtype=np.float32), (min(8, height), min(8, width)))
    measures = PairMeasures(round(float(np.abs(difference).max()), 2))
    if min(height, width) < _LEAST_SIDE:
        return measures, None

    ours, theirs = map(edges, small)
    match, offset = _correlation(ours, theirs), (0, 0)
    if match < _GOOD_MATCH:
        turns = {turn: _correlation(ours, resize(upright(theirs, turn), ours.shape)) for turn in range(2, 9)}
        moved = _peak(ours, theirs)
        best, turn = _correlation(*_overlap(ours, theirs, moved)), max(turns, key=turns.__getitem__)
        if turns[turn] > max(0.25, _CLEARLY_BETTER * max(match, best)):
            measures.turn = turn
        elif best > max(0.2, _CLEARLY_BETTER * match):
            match, offset = best, moved
    measures.match, measures.detail = round(match, 3), round(float(np.mean(theirs * theirs)), 3)
    measures.lift, measures.fading = _asymmetry(*_overlap(small[0], small[1], offset))
    shift = None if measures.turn else fine_shift(mixed, target, (offset[0] * factor, offset[1] * factor))
    scale = max(source_shape) / max(mixed.shape)
    return measures, shift and (round(shift[0] * scale, 2), round(shift[1] * scale, 2))


def fine_shift(mixed: np.ndarray, target: np.ndarray, near: tuple[int, int], window: int = _WINDOW) -> Shift | None:
    """To a fraction of a pixel, from the middle of two grey images. `near` is right to within a few pixels."""
    both = _overlap(mixed, target, near)
    top, left = (max(0, side - window) // 2 for side in both[0].shape)
    ours, theirs = (edges(one[top : top + window, left : left + window]) for one in both)
    offset = _peak(ours, theirs)
    ours, theirs = _overlap(ours, theirs, offset)
    if min(ours.shape) < _LEAST_SIDE // 2 or (match := _correlation(ours, theirs)) < 0.15:
        return (float(near[0]), float(near[1])) if any(near) else None
    found = []
    for axis, step in enumerate(np.eye(2, dtype=int)):
        before, after = (_correlation(*_overlap(ours, theirs, tuple(sign * step))) for sign in (-1, 1))
        # Along a lone straight edge, every shift fits as well as any other.
        bend = 2 * match - before - after
        fraction = (after - before) / (2 * bend) if bend > 0.05 * match else -offset[axis]
        found.append(near[axis] + offset[axis] + fraction)
    return found[0], found[1]


def edges(grey: np.ndarray) -> np.ndarray:
    """Float32 fine detail, with about the same strength wherever there is any."""
    detail = _detail(grey)
    return detail / cv2.sqrt(cv2.blur(detail * detail, (7, 7)) + _NOISE**2)


def _detail(grey: np.ndarray) -> np.ndarray:
    values = grey.astype(np.float32)
    return values - cv2.blur(values, (5, 5))


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.einsum("ij,ij", first, second) / (cv2.norm(first) * cv2.norm(second) + 1e-6))


def _peak(ours: np.ndarray, theirs: np.ndarray) -> tuple[int, int]:
    """The whole (x, y) offset, up to a quarter of each side, at which they correlate best."""
    padding = [(0, cv2.getOptimalDFTSize(side) - side) for side in ours.shape]
    spectra = (cv2.dft(np.pad(one, padding)) for one in (theirs, ours))
    sums = cv2.idft(cv2.mulSpectrums(*spectra, 0, conjB=True))
    down, across = (np.r_[: side // 4 + 1, -(side // 4) : 0] for side in ours.shape)
    row, column = divmod(int(sums[down][:, across].argmax()), len(across))
    return int(across[column]), int(down[row])


def _overlap(ours: np.ndarray, theirs: np.ndarray, offset: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    (x, y), (height, width) = offset, ours.shape
    return (
        ours[max(0, -y) : height - max(0, y), max(0, -x) : width - max(0, x)],
        theirs[max(0, y) : height - max(0, -y), max(0, x) : width - max(0, -x)],
    )


def _asymmetry(mixed: np.ndarray, target: np.ndarray) -> tuple[float, float]:
    """`lift` and `fading`. Both change their sign when the two images are swapped."""
    darkest = cv2.blur(np.minimum(mixed, target), (3, 3))
    is_dark = darkest <= np.quantile(darkest[::2, ::2], 0.15)
    lift = np.log((mixed[is_dark].mean() + _BLACK) / (target[is_dark].mean() + _BLACK))
    ours, theirs = _detail(mixed), _detail(target)
    our_energy, their_energy, shared = (cv2.blur(one, (7, 7)) + 0.5 for one in (ours**2, theirs**2, ours * theirs))
    alike = np.square(np.square(np.square(shared**2 / (our_energy * their_energy)))) * np.sqrt(shared.clip(0, 100))
    fading = np.vdot(alike, cv2.log(their_energy / our_energy)) / (2 * alike.sum() + 1e-6)
    return round(float(lift), 3), round(float(fading), 3)
