"""`Remover`: a trained run, loaded once, for photos as arrays or files."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
import torch

from fumo_priors.errors import FumoError
from fumo_priors.evidence import Evidence
from fumo_priors.images import read_image
from fumo_priors.maps import require_guided_filter
from fumo_priors.progress import log
from fumo_priors.scorers import Scorer, load_scorer
from fumo_priors.scorers.devices import best_device, out_of_memory_means, where
from fumo_priors.scorers.identity import identify
from fumo_priors.scorers.idle import idle_settings
from fumo_priors.settings import (
    BRIGHTNESS,
    IMPORTED,
    LIGHT,
    Backend,
    Layer,
    ScorerIdentity,
    Settings,
    announce,
    changed,
    combine,
    option_tables,
    read_config,
    refuse_idle,
)
from fumo_priors.weights import weights_file, weights_hash

from .augment import Example
from .carry import carry
from .checkpoint import describe, load_model
from .inference import Prepared, prepare, restore, tile_side, working_maps
from .models import RemovalModel

Photo = np.ndarray | str | Path


class Remover:
    """Removes reflections with a coarse, refine or ragnet run: its folder, or one of its weights files.

    `size` is the short side that the models work at, by default the one that they were trained at. `backend`,
    `server` and `config` say how to run the run's scorer, as they do for `precompute`.
    """

    def __init__(
        self,
        run: str | Path,
        *,
        size: int | str | None = None,
        backend: Backend | None = None,
        server: str | Sequence[str] | None = None,
        config: str | Path | Layer | None = None,
        precision: str = "auto",
    ) -> None:
        if precision not in ("auto", "bfloat16", "float32"):
            raise FumoError(f"--precision takes auto, bfloat16 or float32, not {precision!r}.")
        self.file, self.precision = weights_file(run), precision
        self.description = description = describe(self.file)
        if description.kind == "scorer":
            raise FumoError(f"{run} is a scorer, which removes nothing. Give a coarse, refine or ragnet run.")
        self.needs_priors = description.kind != "ragnet"
        if self.needs_priors:
            require_guided_filter()
        maps = working_maps(description.maps, description.settings.data)
        recorded = msgspec.to_builtins({"scorer": description.scorer.settings, "maps": maps})
        self.settings = combine(Settings, recorded, read_config(config), option_tables(size, server, backend=backend))
        self.changes = changed(self.settings, combine(Settings, recorded))
        idle = dict.fromkeys(("run.workers", "run.scheduler", "run.least_label_share"), "it is for `precompute`")
        if self.needs_priors:
            idle |= idle_settings(description.scorer, self.settings)
        else:
            idle |= {key: f"a {description.kind} run reads no priors" for key in self.changes if key != "maps.size"}
        refuse_idle(self.changes, idle)
        announce(self.changes, "the run's own")
        self._kept_scorer: Scorer | None = None
        steps = description.settings.train.steps
        log.info(f"Weights: {self.file} ({description.kind}, step {description.step:,} of {steps:,}).")

    def __call__(self, photo: Photo, strength: float = 1.0) -> np.ndarray:
        """(H, W, 3) uint8 RGB, from such an array or from a file. `strength` 0 is the photo, 1 the result."""
        return self.remove_all([photo], strength)[0]

    def remove_all(self, photos: Sequence[Photo], strength: float = 1.0) -> list[np.ndarray]:
        """Like calling it on each. A large scorer is loaded once for them all, and is gone before the models run."""
        check_strength(strength)
        images = [_as_array(photo) for photo in photos]
        evidence = self._score(images) if self.needs_priors else [None] * len(images)
        prepared = map(self.prepare, images, evidence)
        return [carry(one.photo, one.working, self.restore(one)["result"], strength) for one in prepared]

    @cached_property
    def model(self) -> RemovalModel:
        log.info(f"Removing {where(best_device(), self.precision)}.")
        return load_model(self.file).to(best_device(), memory_format=torch.channels_last).eval()

    @cached_property
    def weights_hash(self) -> str:
        return weights_hash(self.file)

    @cached_property
    def identity(self) -> ScorerIdentity:
        """The run's scorer, checked to be the very one that it was trained with."""
        recorded = self.description.scorer
        if recorded.family == IMPORTED:
            raise FumoError("This run was trained on imported priors, so it has no scorer. Give --priors STORE.")
        if recorded.family == LIGHT and self.settings.scorer == recorded.settings:
            return recorded
        return identify(self.settings.scorer, recorded, served=bool(self.settings.server.urls))

    def prepare(self, photo: np.ndarray, prior: Evidence | np.ndarray | None) -> Prepared:
        return prepare(photo, prior, self.settings.maps)

    def restore(self, prepared: Prepared) -> Example:
        """The models' outputs at the working size, as (h, w, C) float32 in [0, 1]."""
        with out_of_memory_means("Free the GPU of other jobs, or take the priors from a store with --priors."):
            return restore(self.model, prepared.inputs, tile_side(self.description.settings.data), self.precision)

    def _score(self, images: list[np.ndarray]) -> list[Evidence | None]:
        is_small = self.identity.family in (LIGHT, BRIGHTNESS) or bool(self.settings.server.urls)
        if not is_small and self.__dict__.pop("model", None):
            torch.cuda.empty_cache()
        scorer = self._kept_scorer or load_scorer(self.identity, self.settings, self.file.parent)
        self._kept_scorer = scorer if is_small else None
        evidence = [Evidence.blank(image.shape[:2], self.identity.settings) for image in images]
        with nullcontext() if is_small else closing(scorer), ThreadPoolExecutor(scorer.photos_in_flight) as pool:
            list(pool.map(scorer.fill, images, evidence))
        return list(evidence)


def check_strength(strength: float) -> None:
    if not 0 <= strength <= 1:
        raise FumoError(f"--strength must be from 0 to 1, not {strength}.")


def _as_array(photo: Photo) -> np.ndarray:
    if isinstance(photo, str | Path):
        return read_image(photo)
    array = np.ascontiguousarray(photo)
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3 or not array.size:
        raise FumoError(f"A photo must be a path or (H, W, 3) uint8 RGB, not {array.dtype} of shape {array.shape}.")
    return array
