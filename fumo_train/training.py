"""`train`: check the stores and the settings, then start a run or continue it."""

import os
import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from fumo_priors.errors import FumoError
from fumo_priors.files import claim_folder, is_vacant, local_output, sole_writer
from fumo_priors.progress import log
from fumo_priors.scorers.devices import out_of_memory_means
from fumo_priors.settings import BRIGHTNESS, LIGHT, Layer, combine, read_config
from fumo_priors.store.reader import Store
from fumo_priors.weights import KEPT_HEAD, LATEST, RUN_FORMAT, keep_head, weights_file, weights_hash

from .checkpoint import RECORD, Description, describe, load_model
from .data import Crops, describe_store, open_complete, require_same_priors
from .loop import make_accelerator, run_loop
from .objectives import Objective
from .settings import OPERATIONAL, PRESETS, Kind, Preset, TrainSettings

_FEATURE_CACHE = "features"


@dataclass
class TrainResult:
    run: Path
    step: int
    steps: int  # More than `step` if Ctrl-C or SIGTERM stopped it.
    validation: dict[str, float]  # At `step`, if it was validated then.


def train(
    kind: Kind,
    priors: str | Path | Sequence[str | Path],
    output: str | Path,
    *,
    preset: Preset | None = None,
    weights: Sequence[float] | None = None,
    validate: str | Path | None = None,
    steps: int | None = None,
    seed: int | None = None,
    config: str | Path | Layer | None = None,
    coarse: str | Path | None = None,
    base: str | Path | None = None,
    teacher: str | None = None,
    allow_light: bool = False,
) -> TrainResult:
    """Train a model of this `kind` from the stores `priors` into the folder `output`, or continue that run.

    The arguments are the command's options (docs/training.md). They override `config`, which overrides the
    run's own settings, or for a new run its preset: `paper` unless another is named.
    """
    run = local_output(output)
    earlier = describe(run / LATEST) if (run / LATEST).exists() else None
    if not earlier and not is_vacant(run) and not (run / RECORD).exists():
        raise FumoError(f"{run} exists and is not a run. Name a new or an empty folder.")
    if earlier and (kind, preset or earlier.preset) != (earlier.kind, earlier.preset):
        raise FumoError(f"{run} is a {earlier.kind} run with the {earlier.preset} preset. Name another folder.")
    preset = preset or (earlier.preset if earlier else "paper")
    if (kind, preset) not in PRESETS:
        raise FumoError(f"There is no {preset!r} preset for training {kind!r}.")
    if bool(coarse) != (kind == "refine") and (coarse or not earlier):
        raise FumoError("`train refine` needs --coarse RUN, and nothing else takes it.")
    options: Layer = {
        "train": {"steps": steps, "seed": seed},
        "data": {"weights": weights},
        "coarse": {"base": base and str(base)},
        "scorer": {"teacher": teacher},
    }
    start = msgspec.to_builtins(earlier.settings) if earlier else PRESETS[kind, preset]
    settings = combine(TrainSettings, start, read_config(config), options)

    job = _Job(
        kind,
        run,
        [priors] if isinstance(priors, str) or not isinstance(priors, Sequence) else priors,
        validate,
        settings,
    )
    if preset == "paper" and job.uses_priors and not (allow_light or earlier):
        job.refuse_stand_in_priors()
    description = job.describe(preset, coarse)
    if earlier:
        _require_same_run(run, earlier, description)
        description = replace(earlier, settings=description.settings)
        log.info(f"{run} is at step {earlier.step:,} of {settings.train.steps:,}.")
    if description.step < settings.train.steps:
        with out_of_memory_means("Set gradient_checkpointing under [train], or lower the batch or the crop."):
            job.train(description, coarse)
    return TrainResult(run, description.step, settings.train.steps, description.validation)


class _Job:
    """A run's stores, checked before any model loads."""

    def __init__(
        self, kind: Kind, run: Path, priors: Sequence[str | Path], validate: str | Path | None, settings: TrainSettings
    ) -> None:
        if not priors:
            raise FumoError("Name at least one store with --priors.")
        self.kind, self.run, self.uses_priors = kind, run, kind in ("coarse", "refine")
        if kind == "scorer" and settings.scorer.teacher == "auto":
            is_stand_in = _is_stand_in(open_complete(priors[0], paired=False))
            settings = replace(
                settings, scorer=replace(settings.scorer, teacher="truth" if is_stand_in else "evidence")
            )
        distilling = kind == "scorer" and settings.scorer.teacher == "evidence"
        everything = [open_complete(path, paired=not distilling) for path in [*priors, validate] if path]
        self.stores, self.held_out = everything[: len(priors)], everything[-1] if validate else None
        if self.uses_priors or distilling:
            require_same_priors(everything)
        if self.uses_priors and settings.data.short_sides:
            raise FumoError("`short_sides` would resize the cached residual, which is only right at the store's size.")
        if kind != "scorer":
            self.crops = Crops(self.stores, settings.data, settings.train.seed, self.uses_priors)
            settings = replace(settings, data=replace(settings.data, crop=self.crops.crop))
        if self.held_out:
            seen = {row.mixed for store in self.stores for row in store.contents.complete}
            if shared := sum(row.mixed in seen for row in self.held_out.contents.complete):
                log.warning(f"{shared:,} of the validation photos are trained on too, so its figures will flatter.")
        self.settings = settings

    def refuse_stand_in_priors(self) -> None:
        if _is_stand_in(first := self.stores[0]):
            raise FumoError(
                f"{first.path} was scored by {first.scorer.model}, which is not the paper's prior. Give --allow-light "
                "to train the paper preset on it all the same, or use --preset small."
            )

    def describe(self, preset: Preset, coarse: str | Path | None) -> Description:
        root, loop = self.stores[0].contents.root, self.settings.train
        description = Description(
            kind=self.kind,
            preset=preset,
            settings=self.settings,
            stores=[describe_store(store) for store in self.stores],
            validation_store=describe_store(self.held_out) if self.held_out else None,
            scorer=root.scorer,
            maps=root.maps,
            examples_per_step=loop.batch * loop.accumulation * int(os.environ.get("WORLD_SIZE", 1)),
        )
        if coarse:
            first = describe(file := weights_file(coarse))
            if first.kind != "coarse":
                raise FumoError(f"--coarse needs a coarse run, and {coarse} is a {first.kind} run.")
            if first.stores[0]["maps"] != root.maps_fingerprint:
                raise FumoError(f"{coarse} was trained on priors from another scorer or other map settings.")
            log.info(f"Coarse weights: {file}, step {first.step:,} of {first.settings.train.steps:,}.")
            description.coarse_hash = weights_hash(file)
        return description

    def train(self, description: Description, coarse: str | Path | None) -> None:
        accelerator = make_accelerator()
        is_main = accelerator.is_main_process
        with sole_writer(self.run) if is_main else nullcontext():
            if is_main:
                claim_folder(self.run, RECORD, {"format": RUN_FORMAT})
                if self.uses_priors and description.scorer.family == LIGHT:
                    keep_head(self.stores[0].path / KEPT_HEAD, self.run)
            torch.manual_seed(self.settings.train.seed)
            model = load_model(self.run / LATEST) if description.step else None
            with accelerator.main_process_first():  # It downloads and caches for the others.
                objective = self._objective(model, coarse)
            run_loop(objective, description, self.run, accelerator)
            if is_main and description.step == self.settings.train.steps:
                shutil.rmtree(self.run / _FEATURE_CACHE, ignore_errors=True)

    def _objective(self, model: Any, coarse: str | Path | None) -> Objective:
        """Each kind's imports wait until here, so that a refusal does not pay for them."""
        settings = self.settings
        if self.kind == "scorer":
            from .objectives.scorer import scorer_objective

            return scorer_objective(model, self.stores, self.held_out, settings, self.run / _FEATURE_CACHE)
        data = (self.crops, self.held_out, settings)
        objective: Objective
        if self.kind == "coarse":
            from .models.bases import new_coarse_model
            from .objectives.coarse import CoarseObjective

            objective = CoarseObjective(model or new_coarse_model(settings.coarse), *data)
        elif self.kind == "refine":
            from .models.refiner import new_refined_model
            from .objectives.refine import RefineObjective

            model = model or new_refined_model(load_model(weights_file(coarse or "")), settings.refine)
            objective = RefineObjective(model, *data)
        else:
            from .models.ragnet import new_ragnet
            from .objectives.ragnet import RagnetObjective

            objective = RagnetObjective(model or new_ragnet(settings.ragnet, self.crops.crop), *data)
        multiple = objective.model.multiple
        if self.crops.crop % multiple or self.crops.crop < 2 * multiple:
            raise FumoError(f"This model needs a crop that is a multiple of {multiple}, and at least {2 * multiple}.")
        return objective


def _is_stand_in(store: Store) -> bool:
    return store.contents.root.scorer.family in (LIGHT, BRIGHTNESS)


def _require_same_run(run: Path, earlier: Description, now: Description) -> None:
    old, new = (msgspec.to_builtins(one.settings) for one in (earlier, now))
    changes = [
        f"{name} was {value!r} and is now {new[table][name]!r}"
        for table in old
        for name, value in old[table].items()
        if new[table][name] != value and name not in OPERATIONAL
    ]
    if earlier.stores != now.stores or earlier.validation_store != now.validation_store:
        changes.append("its stores, or their samples, are not the same")
    if earlier.examples_per_step != now.examples_per_step:
        changes.append(
            f"batch × accumulation × processes was {earlier.examples_per_step} and is now {now.examples_per_step}"
        )
    if now.coarse_hash not in (None, earlier.coarse_hash):
        changes.append("the coarse weights have changed")
    if now.settings.train.steps < earlier.step:
        changes.append(f"it is already at step {earlier.step}")
    if changes:
        raise FumoError(f"{run} cannot be continued: {'; '.join(changes)}. Name another folder for a new run.")
