"""`train`: check the stores and the settings, then start a run or continue it."""

import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from fumo_priors import FumoError
from fumo_priors.interface import (
    LATEST,
    RUN_FORMAT,
    Tables,
    claim_folder,
    exists,
    local_output,
    log,
    sole_writer,
)
from fumo_priors.interface.datasets import Source
from fumo_priors.interface.models import NO_SCORER, keep_scorer, kind_of, out_of_memory_means, where

from ..data.fresh import FreshPairs
from ..data.stores import as_paths, describe_store, open_complete
from ..methods.base import Method
from ..methods.registry import find_method
from ..runs.checkpoint import load_network, wait_for_last_save
from ..runs.description import RECORD, Description, describe
from ..runs.weights import Weights, open_weights
from ..settings import as_tables
from . import checks
from .configure import Inputs, configure, processes
from .loop import make_accelerator, run_loop
from .stepper import seed_generators

_CACHE = "features"


@dataclass
class TrainResult:
    run: Path
    step: int
    steps: int  # More than `step` if Ctrl-C or SIGTERM stopped it.
    validation: dict[str, float]  # At `step`, if it was validated then.
    skipped: int  # Steps that changed nothing, as their loss or gradient was not finite.


def train(
    kind: str,
    priors: str | Path | Sequence[str | Path] | None,
    output: str | Path,
    *,
    preset: str | None = None,
    weights: Sequence[float] | None = None,
    validate: str | Path | None = None,
    steps: int | None = None,
    seed: int | None = None,
    config: str | Path | Tables | None = None,
    coarse: str | Path | None = None,
    base: str | Path | None = None,
    teacher: str | None = None,
    allow_light: bool = False,
    allow_overlap: bool = False,
    init: str | Path | None = None,
    plugin: str | Path | None = None,
    clean: Source | Sequence[Source] | None = None,
    panoramas: str | Path | None = None,
) -> TrainResult:
    """Train the method named `kind` from the stores `priors` into the folder `output`, or continue that run.

    The arguments are the command's options (docs/training.md). They override `config`, which overrides the
    run's own settings, or for a new run its preset.
    """
    run, method_type = local_output(output), find_method(kind, plugin)
    wait_for_last_save(run)
    earlier = describe(run / LATEST) if exists(run / LATEST) else None
    if not earlier:
        checks.require_no_work_in(run)
    elif (kind, preset or earlier.preset) != (earlier.kind, earlier.preset):
        raise FumoError(f"{run} is a {earlier.kind} run with the {earlier.preset} preset. Name another folder.")
    if coarse and not method_type.first_stage:
        raise FumoError(f"`train {kind}` takes no --coarse.")
    if method_type.first_stage and not (coarse or earlier or init):
        raise FumoError(f"`train {kind}` needs --coarse RUN.")
    first = open_weights(coarse, method_type.first_stage, "--coarse") if coarse else None
    source = open_weights(init, kind, "--init") if init else None
    origin = source.description if source else None
    known = earlier or origin
    preset = preset or (known.preset if known else next(iter(method_type.presets)))
    options: Tables = {
        "train": {"steps": steps, "seed": seed},
        "data": {"weights": weights},
        kind: {"base": base and str(base), "teacher": teacher},
    }
    method = configure(
        method_type, preset, earlier, origin, config, options, Inputs(bool(priors), bool(clean), bool(validate))
    )

    if not (priors or clean) or (panoramas and not clean):
        raise FumoError("Name stores with --priors, or photos to blend with --clean and any --panoramas, or both.")
    method.fresh = FreshPairs(clean, panoramas, run) if clean else None
    stores = [open_complete(path) for path in as_paths(priors)] if priors else []
    method.open(stores, open_complete(validate) if validate else None)
    if preset == "paper" and method.reads_priors() and not (allow_light or earlier):
        checks.require_papers_prior(method.stores[0])
    if method.held_out and not (allow_overlap or earlier):
        checks.require_no_overlap(method.stores, method.fresh, method.held_out)

    description = _describe(method, preset, first, source)
    if earlier:
        description = _continued(run, earlier, description)
    if description.step < method.loop.steps:
        with out_of_memory_means("Set gradient_checkpointing under [train], or lower the batch or the crop."):
            _run(method, description, run, first, source)
    return TrainResult(run, description.step, method.loop.steps, description.validation, len(description.skipped))


def _describe(method: Method, preset: str, first: Weights | None, source: Weights | None) -> Description:
    loop, identity = method.loop, method.stores[0].identity if method.stores else NO_SCORER
    description = Description(
        kind=method.name,
        preset=preset,
        settings=as_tables({"train": loop, "data": method.data, method.name: method.settings}),
        stores=[describe_store(one, method.extra()) for one in method.stores]
        + ([method.fresh.describe()] if method.fresh else []),
        validation_store=describe_store(method.held_out, method.extra()) if method.held_out else None,
        scorer=identity,
        maps=method.maps,
        examples_per_step=loop.batch * loop.accumulation * processes(),
    )
    if source:
        log.info(f"Fine-tuning from {source}.")
        description.init = {"name": source.name, "step": source.description.step, "weights": source.hash}
        description.coarse_hash = source.description.coarse_hash
    if first:
        if not first.published and first.description.stores[0]["maps"] != description.stores[0]["maps"]:
            raise FumoError(f"{first.name} was trained on priors from another scorer or other map settings.")
        log.info(f"Coarse weights: {first}.")
        description.coarse_hash = first.hash
    learnt_from = {one.description.maps.boost_rule for one in (first, source) if one and method.reads_priors()}
    if kind_of(identity).gives_boxes and (rules := learnt_from - {method.maps.boost_rule}):
        log.warning(
            f'Those weights learnt from boost_rule = "{min(rules)}" under [maps], and these stores have another.'
        )
    return description


def _continued(run: Path, earlier: Description, now: Description) -> Description:
    checks.require_same_run(run, earlier, now)
    log.info(f"{run} is at step {earlier.step:,} of {now.loop.steps:,}.")
    rate = earlier.loop.learning_rate
    left = [] if rate == now.loop.learning_rate else [(earlier.step, rate)]
    return replace(earlier, settings=now.settings, earlier_rates=earlier.earlier_rates + left)


def _run(method: Method, description: Description, run: Path, first: Weights | None, source: Weights | None) -> None:
    accelerator, loop = make_accelerator(), method.loop
    is_main = accelerator.is_main_process
    log.info(
        f"Training {where(accelerator.device, loop.precision)}, with {description.examples_per_step} examples a "
        f"step (batch {loop.batch} × accumulation {loop.accumulation} × processes {accelerator.num_processes})."
    )
    with sole_writer(run) if is_main else nullcontext():
        if is_main:
            claim_folder(run, RECORD, {"format": RUN_FORMAT})
            if method.reads_priors():
                keep_scorer(description.scorer, method.stores[0].path, run)
        seed_generators(loop.seed)
        with accelerator.main_process_first():  # It downloads and caches for the others.
            if description.step:
                method.network = load_network(method, run / LATEST)
            else:
                if first:
                    method.take_first_stage(first.load().network)
                method.network = method.fine_tune(source.load(type(method))) if source else method.build()
            method.prepare(run / _CACHE)
        multiple, crop = getattr(method.network, "multiple", 1), method.data.crop
        if crop and (crop % multiple or crop < 2 * multiple):
            raise FumoError(f"This model needs a crop that is a multiple of {multiple}, and at least {2 * multiple}.")
        run_loop(method, description, run, accelerator)
        if is_main and description.step == loop.steps:
            shutil.rmtree(run / _CACHE, ignore_errors=True)
