"""Whether one method's lead over another is more than the luck of the photos."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .benchmarks import Item
from .metrics import LOWER_IS_BETTER, METRICS
from .scoring import Scores

_RESAMPLES = 5000
ALL = "all"


def differences(items: Sequence[Item], scores: dict[str, list[Scores]]) -> list[dict[str, Any]]:
    """For each dataset and for all, each metric, and each two of `scores`: the better one's lead, with its interval.

    The 95% interval is a paired percentile bootstrap. Whole scenes are drawn, within each dataset.
    """
    rng, found = np.random.default_rng(0), []
    names = list(scores)
    for metric in METRICS:
        totals = {}  # By dataset, (1 + resamples, names + 1): the scores' sums and then the count. Row 0 is as it is.
        for dataset in dict.fromkeys(item.dataset for item in items):
            chosen = [n for n, item in enumerate(items) if item.dataset == dataset and metric in scores[names[0]][n]]
            if chosen:
                table = np.array([[*(scores[name][n][metric] for name in names), 1] for n in chosen])
                totals[dataset] = _resampled_sums(table, [items[n].scene for n in chosen], rng)
        everything = [(ALL, np.sum(list(totals.values()), axis=0))] if len(totals) > 1 else []
        for dataset, sums in [*totals.items(), *everything]:
            means = sums[:, :-1] / sums[:, -1:]
            ranked = np.argsort(means[0] if metric in LOWER_IS_BETTER else -means[0], kind="stable")
            for better, worse in itertools.combinations(ranked, 2):
                leads = means[:, better] - means[:, worse]
                is_known = np.ptp(means[1:], axis=0).max() > 1e-12  # One scene says nothing about others.
                low, high = np.quantile(leads[1:], [0.025, 0.975]).tolist() if is_known else (None, None)
                pair = {"dataset": dataset, "metric": metric, "better": names[better], "worse": names[worse]}
                found.append(pair | {"difference": float(leads[0]), "low": low, "high": high})
    return found


def _resampled_sums(table: np.ndarray, scenes: list[str], rng: np.random.Generator) -> np.ndarray:
    labels = np.unique(scenes, return_inverse=True)[1]
    by_scene = np.zeros((count := labels.max() + 1, table.shape[1]))
    np.add.at(by_scene, labels, table)
    drawn = (np.bincount(rng.integers(count, size=count), minlength=count) @ by_scene for _ in range(_RESAMPLES))
    return np.array([by_scene.sum(axis=0), *drawn])
