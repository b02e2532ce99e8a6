"""How well the intensity prior follows the true reflection, as Spearman correlations over cells."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

INTENSITY, BRIGHTNESS, TRUTH = range(3)
LEAST_SCENES = 10  # For an interval.


@dataclass
class Agreement:
    """None where a correlation is undefined, because one side is constant."""

    pooled: float | None
    within_image: float | None


class Estimate(NamedTuple):
    value: float  # NaN where it is undefined.
    pulls: np.ndarray  # (scenes,): how far each scene moves it, to first order. They add up to zero.

    def minus(self, other: "Estimate") -> "Estimate":
        """Both are from the same scenes, so whatever makes a scene easy or hard for both cancels."""
        return Estimate(self.value - other.value, self.pulls - other.pulls)

    def interval(self, comparisons: int = 1) -> list[float] | None:
        """At 95%, for this many comparisons at once. None if the scenes are too few."""
        if (count := len(self.pulls)) < LEAST_SCENES or np.isnan(self.value):
            return None
        z = NormalDist().inv_cdf(1 - 0.025 / comparisons)
        t = z + (z**3 + z) / (4 * (count - 1)) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * (count - 1) ** 2)
        reach = t * np.linalg.norm(self.pulls) * count / (count - 1)
        return [round(float(self.value + side * reach), 4) for side in (-1, 1)]


class Cells:
    """The `Statistics.cells` of some samples. Those whose bytes are empty count for nothing."""

    def __init__(self, cells: Sequence[bytes], has_reflection: np.ndarray | bool = True) -> None:
        self._owners = np.repeat(np.arange(len(cells)), [len(one) // 12 for one in cells])
        self.ranks = _centred_ranks(np.ascontiguousarray(cell_table(cells).T))  # (3, cells)
        self.within = np.full((len(cells), 2), np.nan)  # Of each sample's intensity and brightness.
        of_length = defaultdict(list)
        for index, data in enumerate(cells):
            if data:
                of_length[len(data)].append(index)
        for indices in of_length.values():
            table = cell_table([cells[index] for index in indices]).reshape(len(indices), -1, 3)
            ranks = _centred_ranks(np.ascontiguousarray(table.swapaxes(1, 2)))
            self.within[indices] = correlation(ranks[:, :TRUTH], ranks[:, TRUTH:])
        self.within[np.logical_not(has_reflection)] = np.nan  # Their truth is only noise.

    def agreement(self, column: int = INTENSITY) -> Agreement:
        pooled = correlation(self.ranks[column], self.ranks[TRUTH])
        return Agreement(defined_mean(np.array([pooled])), defined_mean(self.within[:, column]))

    def pooled(self, scenes: np.ndarray, column: int = INTENSITY) -> Estimate:
        """`scenes` has a label for each sample, as frames of one scene are no independent evidence."""
        with np.errstate(invalid="ignore"):
            ours, truth = (one / np.linalg.norm(one) for one in self.ranks[[column, TRUTH]])
        value = float(ours @ truth) if len(ours) else np.nan
        pulls = np.bincount(self._owners, ours * truth - value / 2 * (ours**2 + truth**2), len(scenes))
        present = np.bincount(self._owners, minlength=len(scenes)) > 0
        return Estimate(value, np.bincount(np.unique(scenes[present], return_inverse=True)[1], pulls[present]))


def spearman(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Along the last axis, with tied values at their mean rank. NaN where either side is constant."""
    return correlation(_centred_ranks(first), _centred_ranks(second))


def cell_table(cells: Sequence[bytes]) -> np.ndarray:
    """(cells, 3)."""
    return np.frombuffer(b"".join(cells), "<f4").reshape(-1, 3)


def defined_mean(values: np.ndarray) -> float | None:
    defined = values[~np.isnan(values)]
    return round(float(defined.mean()), 4) if len(defined) else None


def correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of values whose mean along the last axis is zero."""
    with np.errstate(invalid="ignore"):
        return np.vecdot(first, second) / np.sqrt(np.vecdot(first, first) * np.vecdot(second, second))


def _centred_ranks(values: np.ndarray) -> np.ndarray:
    # SciPy has this, but importing scipy.stats takes longer than the whole summary.
    if not (count := values.shape[-1]):
        return values
    order = np.argsort(values, axis=-1)
    is_new = np.diff(np.take_along_axis(values, order, axis=-1), axis=-1, prepend=-np.inf) != 0
    starts = np.flatnonzero(is_new)
    lengths = np.diff(starts, append=values.size)
    mean_ranks = starts % count + (lengths - count) / 2
    ranks = np.empty(values.shape)
    np.put_along_axis(ranks, order, np.repeat(mean_ranks, lengths).reshape(values.shape), axis=-1)
    return ranks
