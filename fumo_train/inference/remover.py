"""`Remover`: a trained run, loaded once, for photos as arrays or files."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from fumo_priors import FumoError
from fumo_priors.interface import (
    Backend,
    Settings,
    Shape,
    Tables,
    combine,
    fit_extra,
    log,
    option_tables,
    read_config,
    read_image,
)
from fumo_priors.interface.models import Prior, RunScorer, best_device, can_run_qwen, out_of_memory_means, where

from ..data.augment import Example
from ..methods.base import Method
from ..methods.registry import find_method
from ..runs.weights import Weights, open_weights
from .restore import Prepared, at_full_size, prepare, prepare_as_published, restore, restore_as_published, working_maps

PUBLISHED_FUMO = "LulululuDe/FUMO"

Photo = np.ndarray | str | Path


class Remover:
    """Removes reflections with a run, given by its folder, a weights file or a hub id, or with published weights.

    `light` names the remover that ships with fumo. That is the default, unless Qwen2.5-VL can run here.

    `size` is the short side that the models work at, by default the one that they were trained at. `backend`,
    `server` and `config` say how to run the run's scorer, as they do for `precompute`. `plugin` is the file with the
    run's method, if that is neither fumo's nor installed. `scorer` names another one than the run's.
    """

    def __init__(
        self,
        run: str | Path | None = None,
        *,
        size: int | str | None = None,
        backend: Backend | None = None,
        server: str | Sequence[str] | None = None,
        config: str | Path | Tables | None = None,
        precision: str = "auto",
        plugin: str | Path | None = None,
        scorer: str | Path | None = None,
    ) -> None:
        if precision not in ("auto", "bfloat16", "float32"):
            raise FumoError(f"--precision takes auto, bfloat16 or float32, not {precision!r}.")
        self.weights = open_weights(run) if run is not None else _default_weights(config, server, backend)
        self.precision, is_chosen, run = precision, run is None, run or self.weights.name
        self.description = description = self.weights.description
        self.method_type = find_method(description.kind, plugin)
        if not self.method_type.removes:
            raise FumoError(f"{run} is a {description.kind} run, which removes nothing.")
        self.as_published = self.weights.published if size == "published" else None
        if size == "published" and not self.as_published:
            raise FumoError(f"--size published is for weights as their authors published them, and {run} is a run.")
        if not is_chosen:
            log.info(f"Weights: {self.weights}.")
        self.needs_priors = self.method_type.reads_priors()
        options = [read_config(config), option_tables(None if self.as_published else size, server, backend=backend)]
        maps, home = working_maps(description.maps, description.data), self.weights.path.parent
        self.scorer = RunScorer(
            description.scorer, maps, options, home, self.needs_priors, str(scorer) if scorer else None
        )

    def __call__(self, photo: Photo, strength: float = 1.0, extra: Example | None = None) -> np.ndarray:
        """(H, W, 3) uint8 RGB, from such an array or from a file. `strength` 0 is the photo, 1 the result.

        `extra` has the photo's own maps by name, for a method that reads any.
        """
        return self.remove_all([photo], strength, [extra or {}])[0]

    def remove_all(
        self, photos: Sequence[Photo], strength: float = 1.0, extra: Sequence[Example] = ()
    ) -> list[np.ndarray]:
        """Like calling it on each. A large scorer is loaded once for them all, and is gone before the models run."""
        check_strength(strength)
        images = [_as_array(photo) for photo in photos]
        maps = [
            self._fitted(one, image.shape[:2]) for one, image in zip(extra or [{}] * len(images), images, strict=True)
        ]
        if self.needs_priors and self.scorer.is_large and self.__dict__.pop("method", None):
            torch.cuda.empty_cache()
        priors = self.scorer.score(images) if self.needs_priors else [None] * len(images)
        prepared = map(self.prepare, images, priors, maps)
        return [at_full_size(one, self.restore(one), strength) for one in prepared]

    @cached_property
    def method(self) -> Method:
        log.info(f"Removing {where(best_device(), self.precision)}.")
        method = self.weights.load(self.method_type)
        method.place_on(best_device())
        return method.eval()

    def prepare(self, photo: np.ndarray, prior: Prior | None, extra: Example | None = None) -> Prepared:
        if self.as_published:
            return prepare_as_published(photo, prior, self.scorer.settings.maps, self.as_published)
        return prepare(photo, prior, self.scorer.settings.maps, extra, self.method_type.tiled)

    def _fitted(self, extra: Example, shape: Shape) -> Example:
        if set(extra) != set(wanted := self.method_type.extra()):
            raise FumoError(f"This method takes the extra maps {wanted}, and `extra` has {list(extra)}.")
        return {name: fit_extra(np.asarray(values), shape, shape, name) for name, values in extra.items()}

    def restore(self, prepared: Prepared) -> Example:
        """The network's outputs at the working size, as (h, w, C) float32 in [0, 1]."""
        with out_of_memory_means("Free the GPU of other jobs, or take the priors from a store with --priors."):
            if self.as_published:
                return restore_as_published(self.method, prepared.inputs, self.precision, self.as_published)
            return restore(self.method, prepared.inputs, self.precision)


def _default_weights(
    config: str | Path | Tables | None, server: str | Sequence[str] | None, backend: Backend | None
) -> Weights:
    if can_run_qwen(combine(Settings, read_config(config), option_tables(None, server, backend=backend))):
        log.info(f"Using the FUMO authors' weights, {PUBLISHED_FUMO}. For a far quicker remover, give --model light.")
        return open_weights(PUBLISHED_FUMO)
    log.warning(
        "Using fumo's light remover, as no GPU here can hold Qwen2.5-VL. For the stronger published FUMO, run on a "
        f"24 GB GPU, or give --model {PUBLISHED_FUMO} with --server URL or --scorer light."
    )
    return open_weights(None)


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
