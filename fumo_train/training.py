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
from fumo_priors.files import claim_folder, exists, is_vacant, local_output, sole_writer
from fumo_priors.local_names import is_stand_in
from fumo_priors.progress import counted, first_few, log
from fumo_priors.scenes import find_overlap, shown_in
from fumo_priors.scorers.devices import out_of_memory_means, where
from fumo_priors.settings import BRIGHTNESS, LIGHT, Layer, announce, changed, combine, read_config, refuse_idle
from fumo_priors.store.reader import Store
from fumo_priors.weights import BEST, KEPT_HEAD, LATEST, RUN_FORMAT, keep_head, weights_file, weights_hash

from .checkpoint import RECORD, Description, describe, load_model
from .data import Crops, describe_store, open_complete, require_same_priors
from .loop import make_accelerator, run_loop
from .objectives import Objective
from .settings import OPERATIONAL, PRESETS, Kind, Preset, TrainSettings, idle_settings

_FEATURE_CACHE = "features"


@dataclass
class TrainResult:
    run: Path
    step: int
    steps: int  # More than `step` if Ctrl-C or SIGTERM stopped it.
    validation: dict[str, float]  # At `step`, if it was validated then.
    skipped: int  # Steps that changed nothing, as their loss or gradient was not finite.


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
    allow_overlap: bool = False,
) -> TrainResult:
    """Train a model of this `kind` from the stores `priors` into the folder `output`, or continue that run.

    The arguments are the command's options (docs/training.md). They override `config`, which overrides the
    run's own settings, or for a new run its preset: `paper` unless another is named.
    """
    run = local_output(output)
    earlier = describe(run / LATEST) if exists(run / LATEST) else None
    if not earlier:
        _require_no_work_in(run)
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
    tables = read_config(config)
    settings = combine(TrainSettings, start, tables, options)
    refuse_idle(changed(settings, combine(TrainSettings, start)), idle_settings(kind, settings, bool(validate)))
    if not earlier and settings.ragnet.unveil and not settings.ragnet.from_input:
        raise FumoError("`unveil` under [ragnet] needs `from_input`. Turn both on, or both off.")
    announce(changed(settings, combine(TrainSettings, PRESETS[kind, preset])), f"the {preset} preset's")
    settings = _with_accumulation(settings, tables.get("train", {}), earlier)

    job = _Job(
        kind,
        run,
        [priors] if isinstance(priors, str) or not isinstance(priors, Sequence) else priors,
        validate,
        settings,
    )
    if preset == "paper" and job.uses_priors and not (allow_light or earlier):
        job.refuse_stand_in_priors()
    if not (allow_overlap or earlier):
        job.refuse_overlap()
    description = job.describe(preset, coarse)
    if earlier:
        _require_same_run(run, earlier, description)
        description = replace(earlier, settings=description.settings)
        if settings.train.learning_rate != earlier.settings.train.learning_rate:
            description.earlier_rates = [*earlier.earlier_rates, (earlier.step, earlier.settings.train.learning_rate)]
        log.info(f"{run} is at step {earlier.step:,} of {settings.train.steps:,}.")
    if description.step < settings.train.steps:
        with out_of_memory_means("Set gradient_checkpointing under [train], or lower the batch or the crop."):
            job.train(description, coarse)
    return TrainResult(run, description.step, settings.train.steps, description.validation, len(description.skipped))


class _Job:
    """A run's stores, checked before any model loads."""

    def __init__(
        self, kind: Kind, run: Path, priors: Sequence[str | Path], validate: str | Path | None, settings: TrainSettings
    ) -> None:
        if not priors:
            raise FumoError("Name at least one store with --priors.")
        self.kind, self.run, self.uses_priors = kind, run, kind in ("coarse", "refine")
        if kind == "scorer" and settings.scorer.teacher == "auto":
            is_ours = _is_stand_in(open_complete(priors[0], paired=False))
            settings = replace(settings, scorer=replace(settings.scorer, teacher="truth" if is_ours else "evidence"))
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
        self.settings = settings

    def refuse_overlap(self) -> None:
        if not self.held_out:
            return
        held_out = shown_in(self.held_out.contents)
        for store in self.stores:
            if overlap := find_overlap(held_out, shown_in(store.contents)):
                lines = [f"{ours} and {one.other}: {one.why}" for ours, one in overlap.items()]
                raise FumoError(
                    f"{len(overlap):,} of the {counted(len(held_out), 'sample')} in {self.held_out.path} overlap "
                    f"{store.path}, so validation would flatter the model:\n{first_few(lines, 5)}\n"
                    "Split by scene with `fumo manifest --holdout`, or give --allow-overlap."
                )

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
            examples_per_step=loop.batch * loop.accumulation * _processes(),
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
        is_main, loop = accelerator.is_main_process, self.settings.train
        log.info(
            f"Training {where(accelerator.device, loop.precision)}, with {description.examples_per_step} examples a "
            f"step (batch {loop.batch} × accumulation {loop.accumulation} × processes {accelerator.num_processes})."
        )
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


def _processes() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def _require_no_work_in(run: Path) -> None:
    if not is_vacant(run) and not exists(run / RECORD):
        raise FumoError(f"{run} exists and is not a run. Name a new or an empty folder.")
    if saved := [*run.glob(BEST), *run.glob("optimiser-*.safetensors")]:
        raise FumoError(
            f"{run} has {saved[0].name} but no {LATEST}, so it cannot be continued, and starting again would destroy "
            f"what is there. Put {LATEST} back, or name another folder."
        )


def _with_accumulation(settings: TrainSettings, given: dict[str, Any], earlier: Description | None) -> TrainSettings:
    """Keep the examples in a step the same, however many processes share them."""
    loop = settings.train
    wanted = given.get("examples") or (earlier.examples_per_step if earlier else loop.examples)
    at_once = loop.batch * _processes()
    if wanted and "accumulation" not in given:
        loop = replace(loop, accumulation=max(1, wanted // at_once))
    # More at once than a preset's step is the user's own choice of batch or processes.
    must_match = "examples" in given or (wanted and at_once < wanted and "accumulation" not in given)
    if must_match and at_once * loop.accumulation != wanted:
        raise FumoError(
            f"A step has {wanted} examples, which batch {loop.batch} × accumulation {loop.accumulation} × processes "
            f"{_processes()} does not give. Change `examples`, `batch` or `accumulation` under [train]."
        )
    return replace(settings, train=loop)


def _is_stand_in(store: Store) -> bool:
    return store.contents.root.scorer.family in (LIGHT, BRIGHTNESS)


def _require_same_run(run: Path, earlier: Description, now: Description) -> None:
    old, new = (msgspec.to_builtins(one.settings) for one in (earlier, now))
    changes = [
        f"{name} was {value!r} and is now {new[table][name]!r}"
        for table in old
        for name, value in old[table].items()
        if new[table][name] != value and name not in OPERATIONAL and not is_stand_in(value)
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
