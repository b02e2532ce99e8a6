"""The priors that `compare` sets side by side: stores as they are, or with other map settings."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from ..errors import FumoError
from ..priors.agreement import INTENSITY, cell_table
from ..priors.intensity import require_guided_filter, stored_intensity
from ..runtime.progress import progress_bar
from ..runtime.threads import thread_count
from ..scorers.registry import idle_settings
from ..settings import MapSettings, Settings, Tables, changed, combine, read_config, refuse_idle
from ..store.reader import Sample, open_store
from ..store.statistics import cell_means
from .survey import Survey

_IDLE = {
    "maps.size": "maps are tried at the store's size. To compare sizes, make a store of each",
    "maps.residual_levels": "it does not change the intensity",
    "scorer": "--maps scores nothing. Make a store with each scorer or prompt, using precompute --limit",
}


@dataclass
class Candidate:
    name: str
    survey: Survey
    maps: MapSettings | None = None  # If they are not the store's own.

    def sample(self, index: int) -> Sample:
        return Sample(self.survey.contents, self.survey.rows[index])

    def intensity(self, sample: Sample) -> np.ndarray:
        """(H, W) uint8."""
        if self.maps and sample.evidence:
            return stored_intensity(sample.mixed, sample.evidence, self.maps)
        return sample.stored("intensity")

    def cells(self, indices: Sequence[int], thorough: bool) -> list[bytes]:
        """As `Statistics.cells`. Format 1 has none for a photo without a target, unless `thorough` reads it."""

        def tried(index: int) -> bytes:
            sample = self.sample(index)
            means = cell_means(self.intensity(sample)) / 255
            table = cell_table([self.survey.statistics[index].cells or bytes(12 * len(means))]).copy()
            table[:, INTENSITY] = means
            return table.tobytes()

        stored = [self.survey.statistics[index].cells for index in indices]
        if not self.maps and (all(stored) or not thorough):
            return stored
        with ThreadPoolExecutor(thread_count()) as pool:
            return list(progress_bar(f"Trying {self.name}", len(indices), over=pool.map(tried, indices)))


def open_candidates(stores: Sequence[str | Path], maps: Sequence[str | Path | Tables]) -> list[Candidate]:
    """Each store as it is, and then with each of `maps`."""
    opened = [open_store(store) for store in stores]
    if len(opened) * (1 + len(maps)) < 2:
        raise FumoError("Name two stores or more, or a store and other map settings with --maps FILE.toml.")
    labels = _names([f"settings {n}" if isinstance(one, dict) else str(one) for n, one in enumerate(maps, 1)])
    candidates = []
    for name, store in zip(_names([str(one.path) for one in opened]), opened, strict=True):
        candidates.append(Candidate(name, survey := Survey(store.contents)))
        recorded = msgspec.to_builtins({"scorer": store.scorer, "maps": store.maps})
        for label, config in zip(labels, maps, strict=True):
            if store.contents.is_imported:
                raise FumoError(f"{name} has imported priors, and so no evidence to try map settings on.")
            require_guided_filter()
            if "maps" not in (tables := read_config(config)):
                raise FumoError(f"{label} has no [maps] table.")
            settings = combine(Settings, recorded, tables)
            refuse_idle(changed(settings, combine(Settings, recorded)), idle_settings(store.identity, settings) | _IDLE)
            candidates.append(Candidate(f"{name} + {label}" if len(opened) > 1 else label, survey, settings.maps))
    return candidates


def _names(paths: list[str]) -> list[str]:
    """Their last names, or where two share one, as much as tells them apart."""
    if len(set(paths)) < len(paths):
        raise FumoError(f"{next(one for one in paths if paths.count(one) > 1)} is named twice.")
    if len(set(names := [Path(one).name for one in paths])) == len(paths):
        return names
    shared = os.path.commonprefix(paths).rpartition("/")[0]  # noqa: RUF071 (they may be URLs)
    return [one.removeprefix(shared).lstrip("/") for one in paths]
