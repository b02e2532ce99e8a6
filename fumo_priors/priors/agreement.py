"""How well the intensity prior follows the true reflection, as Spearman correlations over cells."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

INTENSITY, BRIGHTNESS, TRUTH = range(3)


@dataclass
class Agreement:
    """None where a correlation is undefined, because one side is constant."""

    pooled: float | None
    within_image: float | None


def spearman(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Along the last axis, with tied values at their mean rank. NaN where either side is constant."""
    return _correlation(_centred_ranks(first), _centred_ranks(second))


def agreements(cells: Sequence[bytes]) -> tuple[Agreement, Agreement, np.ndarray]:
    """Of the intensity, of plain brightness, and (n,) of each sample's intensity, from `Statistics.cells`."""
    within = np.full((len(cells), 2), np.nan)
    of_length = defaultdict(list)
    for index, data in enumerate(cells):
        if data:
            of_length[len(data)].append(index)
    if not of_length:
        return Agreement(None, None), Agreement(None, None), within[:, INTENSITY]
    for indices in of_length.values():
        table = _table([cells[index] for index in indices]).reshape(len(indices), -1, 3)
        within[indices] = _against_truth(table.swapaxes(1, 2))
    pooled = _against_truth(_table(cells).T)
    intensity, brightness = (
        Agreement(_mean(pooled[[column]]), _mean(within[:, column])) for column in (INTENSITY, BRIGHTNESS)
    )
    return intensity, brightness, within[:, INTENSITY]


def _table(cells: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(cells), "<f4").reshape(-1, 3)


def _against_truth(columns: np.ndarray) -> np.ndarray:
    """(..., 2) from (..., 3, cells)."""
    ranks = _centred_ranks(np.ascontiguousarray(columns))
    return _correlation(ranks[..., :TRUTH, :], ranks[..., TRUTH:, :])


def _mean(values: np.ndarray) -> float | None:
    defined = values[~np.isnan(values)]
    return round(float(defined.mean()), 4) if len(defined) else None


def _correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.vecdot(first, second) / np.sqrt(np.vecdot(first, first) * np.vecdot(second, second))


def _centred_ranks(values: np.ndarray) -> np.ndarray:
    # SciPy has this, but importing scipy.stats takes longer than the whole summary.
    count = values.shape[-1]
    order = np.argsort(values, axis=-1)
    is_new = np.diff(np.take_along_axis(values, order, axis=-1), axis=-1, prepend=-np.inf) != 0
    starts = np.flatnonzero(is_new)
    lengths = np.diff(starts, append=values.size)
    mean_ranks = starts % count + (lengths - count) / 2
    ranks = np.empty(values.shape)
    np.put_along_axis(ranks, order, np.repeat(mean_ranks, lengths).reshape(values.shape), axis=-1)
    return ranks
