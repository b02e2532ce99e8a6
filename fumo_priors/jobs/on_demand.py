"""Priors for photos that a trained model is to see, from its own scorer or from a store."""

import tempfile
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
from ..priors.intensity import require_guided_filter, stored_intensity, to_levels
from ..priors.residual import lowpass, residual_of
from ..runtime.progress import log
from ..runtime.weights import keep_head
from ..scorers.choice import can_run_qwen
from ..scorers.kind import Scorer
from ..scorers.registry import identify, idle_settings, kind_of, load_scorer
from ..settings import (
    QWEN,
    MapSettings,
    ScorerIdentity,
    ScorerSettings,
    Settings,
    Tables,
    announce,
    changed,
    combine,
    refuse_idle,
)
from ..store.arrays import read_evidence
from ..store.contents import Contents
from ..store.reader import Sample, open_store
from ..store.records import Root
from .scoring import Unscored, score

Prior = Evidence | np.ndarray  # The latter is an (h, w) intensity map at any size.
_UNPINNED = "unpinned"  # As a family.


def prior_maps(working: np.ndarray, prior: Prior, maps: MapSettings) -> dict[str, np.ndarray]:
    """Float32 (h, w, 1) `intensity` and (h, w, 3) `residual` for `working`, the uint8 photo at any size."""
    if isinstance(prior, Evidence):
        levels = stored_intensity(working, prior, maps)
    else:
        levels = to_levels(resize(prior, working.shape[:2]).clip(0, 1))
    return {
        # In whole levels, as a store keeps it and as training saw it.
        "intensity": levels[..., None] / np.float32(255),
        "residual": residual_of(working, lowpass(working, maps.residual_levels)),
    }


class StoredPriors:
    """By a photo's hash."""

    def __init__(self, contents: Contents) -> None:
        self._contents, self.scorer = contents, contents.root.scorer_fingerprint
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


def papers_priors(maps: Tables) -> tuple[ScorerIdentity, MapSettings]:
    """For weights that were trained elsewhere, on Qwen's answers to prompts and at a revision that we do not know."""
    return ScorerIdentity(ScorerSettings(), _UNPINNED, from_folder=False), combine(Settings, maps).maps


class RunScorer:
    """The scorer and the map settings that a run recorded, with the user's `options`. `home` is the run's folder.

    `other` names a scorer to use in place of the recorded one.
    """

    def __init__(
        self,
        recorded: ScorerIdentity,
        maps: MapSettings,
        options: Sequence[Tables],
        home: Path,
        is_used: bool,
        other: str | None = None,
    ) -> None:
        if other and not is_used:
            raise FumoError("--scorer can have no effect: this run reads no priors. Leave it out.")
        self._recorded, self._home, self._other = recorded, home, other
        self._kept: Scorer | None = None
        scorer = ScorerSettings(model=other) if other else recorded.settings
        own = msgspec.to_builtins({"scorer": scorer, "maps": maps})
        self.settings = combine(Settings, own, *options)
        self._changes = changed(self.settings, combine(Settings, own))
        used = self._identity if other else recorded
        idle = dict.fromkeys(("run.workers", "run.scheduler", "run.least_label_share"), "it is for `precompute`")
        unused = {key: "this run reads no priors" for key in self._changes if key != "maps.size"}
        refuse_idle(self._changes, idle | (idle_settings(used, self.settings) if is_used else unused))
        announce(self._changes, "the run's own")
        if other and self.variant_of(None):
            log.warning(
                f"Scoring with {other}, and not with {recorded.settings.model}, which these weights were trained "
                "with. The effect on quality is unmeasured; with no gate at all, the FUMO paper loses 0.6 dB."
            )
        # A large model on this machine is freed after each use, to make room for the run's own.
        self.is_large = kind_of(used).reads_prompts and not self.settings.server.urls
        if is_used:
            require_guided_filter()

    def variant_of(self, stored: StoredPriors | None) -> str | None:
        """The fingerprint of the scorer behind the priors, unless it is the very one that the run recorded."""
        used = stored.scorer if stored else self._identity.fingerprint
        return None if used == self._recorded.fingerprint else used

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
        ours, theirs = self._identity if self._other else self._recorded, kind_of(opened.identity)
        is_same = opened.scorer_fingerprint == ours.fingerprint
        may_stand_for = ours.family == _UNPINNED or not theirs.load  # Imported priors are the user's word for it.
        if not (is_same or (may_stand_for and theirs.is_papers_prior and kind_of(ours).is_papers_prior)):
            raise FumoError(
                f"{store} is from another scorer ({opened.scorer.model}) than the weights were trained with "
                f"({ours.settings.model}). To use it all the same, name its scorer with --scorer."
            )
        return StoredPriors(opened.contents)

    @cached_property
    def _identity(self) -> ScorerIdentity:
        scorer, is_free = self.settings.scorer, self._other or self._recorded.family == _UNPINNED
        if is_free and scorer.model == QWEN and not can_run_qwen(self.settings):
            raise FumoError(
                "These weights take their prior from Qwen2.5-VL, and no GPU here can hold it. Give --scorer light to "
                "use fumo's own scorer, --server URL for a Qwen elsewhere, or --priors STORE."
            )
        return identify(scorer, None if is_free else self._recorded, served=bool(self.settings.server.urls))

    def _load(self) -> Scorer:
        identity, head = self._identity, kind_of(self._identity).head
        if not (head and self._other):
            return load_scorer(identity, self.settings, self._home)
        with tempfile.TemporaryDirectory() as home:
            keep_head(head(identity.settings.model), Path(home))
            return load_scorer(identity, self.settings, Path(home))
