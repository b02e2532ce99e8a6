"""Priors for photos that a trained model is to see, from its own scorer or from a store."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from ..datasets.photos import Photo
from ..errors import BadInput, FumoError
from ..images.pixels import resize
from ..priors.evidence import Evidence
from ..priors.intensity import intensity_map, require_guided_filter, to_levels
from ..priors.residual import lowpass, residual_of
from ..scorers.kind import Scorer
from ..scorers.registry import identify, idle_settings, kind_of, load_scorer
from ..settings import MapSettings, ScorerIdentity, Settings, Tables, announce, changed, combine, refuse_idle
from ..store.arrays import read_evidence
from ..store.contents import Contents
from ..store.reader import Sample, open_store
from ..store.records import Root
from .scoring import Unscored, score

Prior = Evidence | np.ndarray  # The latter is an (h, w) intensity map at any size.


def prior_maps(photo: np.ndarray, working: np.ndarray, prior: Prior, maps: MapSettings) -> dict[str, np.ndarray]:
    """Float32 (h, w, 1) `intensity` and (h, w, 3) `residual` for `working`, the uint8 `photo` at another size."""
    size = working.shape[:2]
    if isinstance(prior, Evidence):
        prior = intensity_map(working if working.size < photo.size else photo, prior, maps, size)
    return {
        # In whole levels, as a store keeps it and as training saw it.
        "intensity": to_levels(resize(prior, size).clip(0, 1))[..., None] / np.float32(255),
        "residual": residual_of(working, lowpass(working, maps.residual_levels)),
    }


class StoredPriors:
    """By a photo's hash."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._imported = {row.mixed: row for row in contents.complete} if contents.is_imported else {}

    def __getitem__(self, photo: str) -> Prior:
        if photo in self._imported:
            return Sample(self._contents, self._imported[photo]).intensity
        if photo not in self._contents.scored:
            raise BadInput(f"{self._contents.path} has no priors for it; run `fumo precompute` on it first")
        return read_evidence(self._contents.evidence[photo])

    def key(self, photo: str) -> str | None:
        """What else an imported prior follows from. A scorer's follows from the photo alone."""
        return self._imported[photo].key if photo in self._imported else None


class RunScorer:
    """The scorer and the map settings that a run recorded, with the user's `options`. `home` is the run's folder."""

    def __init__(
        self, recorded: ScorerIdentity, maps: MapSettings, options: Sequence[Tables], home: Path, is_used: bool
    ) -> None:
        self._recorded, self._home = recorded, home
        self._kept: Scorer | None = None
        own = msgspec.to_builtins({"scorer": recorded.settings, "maps": maps})
        self.settings = combine(Settings, own, *options)
        self._changes = changed(self.settings, combine(Settings, own))
        idle = dict.fromkeys(("run.workers", "run.scheduler", "run.least_label_share"), "it is for `precompute`")
        unused = {key: "this run reads no priors" for key in self._changes if key != "maps.size"}
        refuse_idle(self._changes, idle | (idle_settings(recorded, self.settings) if is_used else unused))
        announce(self._changes, "the run's own")
        # A large model on this machine is freed after each use, to make room for the run's own.
        self.is_large = kind_of(recorded).reads_prompts and not self.settings.server.urls
        if is_used:
            require_guided_filter()

    def score(self, images: list[np.ndarray]) -> list[Evidence]:
        scorer = self._kept or self._load()
        self._kept = None if self.is_large else scorer
        evidence = [Evidence.blank(image.shape[:2], self._identity.settings) for image in images]
        with closing(scorer) if self.is_large else nullcontext(), ThreadPoolExecutor(scorer.photos_in_flight) as pool:
            list(pool.map(scorer.fill, images, evidence))
        return evidence

    def score_files(self, photos: list[Photo], folder: Path) -> tuple[StoredPriors, dict[str, str]]:
        """Also gives the failures, by id. `folder` keeps the evidence for a rerun, and no record of any path."""
        root = Root.of(self._identity, self.settings.maps)
        before = Contents(folder, root)
        distinct = {one.hash: Unscored(one.hash, one.path, one.shape, before.evidence.get(one.hash)) for one in photos}
        waiting = [one for one in distinct.values() if one.hash not in before.scored]
        ticks = score(waiting.__iter__, self._load, before.evidence_folder, "0", self.settings)
        causes = {key: outcome for some in ticks for key, outcome in some.items() if isinstance(outcome, str)}
        return StoredPriors(Contents(folder, root)), {one.id: causes[one.hash] for one in photos if one.hash in causes}

    def take_from(self, store: str | Path) -> StoredPriors:
        scoring = ("scorer", "run", "server", "transformers", "vllm")
        refuse_idle(self._changes, dict.fromkeys(scoring, "with --priors nothing is scored"))
        opened = open_store(store)
        if opened.scorer_fingerprint != self._recorded.fingerprint:
            ours, theirs = self._recorded.settings.model, opened.scorer.model
            raise FumoError(f"{store} is from another scorer ({theirs}) than the run was trained with ({ours}).")
        return StoredPriors(opened.contents)

    @cached_property
    def _identity(self) -> ScorerIdentity:
        return identify(self.settings.scorer, self._recorded, served=bool(self.settings.server.urls))

    def _load(self) -> Scorer:
        return load_scorer(self._identity, self.settings, self._home)
