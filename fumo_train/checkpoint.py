"""A run's folder: its weights, what is needed to continue it, and what they were made from."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
import torch
from accelerate import init_empty_weights
from msgspec import Struct
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from fumo_priors.errors import FumoError
from fumo_priors.files import flush_to_disk, replacing
from fumo_priors.local_names import hide_paths
from fumo_priors.settings import MapSettings, ScorerIdentity
from fumo_priors.weights import BEST, LATEST, RUN_FORMAT, read_description

from .settings import Kind, Preset, TrainSettings

RECORD = "run.json"
FROZEN = "frozen.safetensors"

State = dict[str, Tensor]


class Description(Struct, kw_only=True):
    """What every weights file says about itself. It is saved without any path."""

    format: int = RUN_FORMAT
    kind: Kind
    preset: Preset
    settings: TrainSettings
    stores: list[dict[str, Any]]  # Their fingerprints.
    validation_store: dict[str, Any] | None
    scorer: ScorerIdentity
    maps: MapSettings
    coarse_hash: str | None = None  # Of the weights file that a refiner was trained on.
    examples_per_step: int = 0  # Over all processes and accumulated passes.
    model: Any = None  # The model's config, with the coarse stage's β.
    step: int = 0
    validation: dict[str, float] = {}  # At this step, if it was validated.
    best: float | None = None  # The best validation figure up to this step.
    skipped: list[int] = []  # The steps whose loss or gradient was not finite.
    earlier_rates: list[tuple[int, float]] = []  # Each learning rate that the run has left, after its last step.


def describe(file: Path) -> Description:
    return msgspec.convert(read_description(file), Description)


def save_frozen(model: nn.Module, description: Description, run: Path) -> None:
    """The parameters that do not train, which a run saves once."""
    (run / FROZEN).unlink(missing_ok=True)  # From a start that never reached a checkpoint.
    if state := _weights(model, frozen=True):
        _save({run / FROZEN: (state, _metadata(description))})


def save_checkpoint(model: nn.Module, moments: State, description: Description, run: Path, is_best: bool) -> None:
    """Replacing the latest weights is the step that commits it, so a crash leaves the old checkpoint or the new."""
    weights, current = (_weights(model, frozen=False), _metadata(description)), optimiser_file(run, description.step)
    best = {run / BEST: weights} if is_best else {}
    _save({run / LATEST: weights, **best, current: (moments, {"format": str(RUN_FORMAT)})})
    for file in run.glob("optimiser-*.safetensors"):
        if file != current:
            file.unlink()


def _weights(model: nn.Module, frozen: bool) -> State:
    """Buffers go with the trained parameters, since some, such as a batch norm's, change too."""
    fixed = {name for name, one in model.named_parameters(remove_duplicate=False) if not one.requires_grad}
    return {name: value for name, value in model.state_dict().items() if (name in fixed) == frozen}


def _metadata(description: Description) -> dict[str, str]:
    return {"fumo": json.dumps(hide_paths(msgspec.to_builtins(description)))}


def load_model(file: Path) -> Any:
    """The model with the weights in `file`, and the frozen ones beside it. It needs no base and no optimiser."""
    description = describe(file)
    with init_empty_weights():
        model = _empty_model(description)
    frozen = file.with_name(FROZEN)
    try:
        state = (load_file(frozen) if frozen.exists() else {}) | load_file(file)
        model.load_state_dict({name: value.clone() for name, value in state.items()}, assign=True)
    except (RuntimeError, SafetensorError):
        raise FumoError(f"{file} cannot be loaded: it, or {FROZEN} beside it, is missing or damaged.") from None
    return model


def _empty_model(description: Description) -> nn.Module:
    # Imported here, as only the first two need diffusers, which is slow to import.
    if description.kind == "coarse":
        from .models.coarse import CoarseConfig, CoarseModel

        return CoarseModel(msgspec.convert(description.model, CoarseConfig))
    if description.kind == "refine":
        from .models.refiner import RefinedModel, RefinerConfig

        return RefinedModel(msgspec.convert(description.model, RefinerConfig))
    if description.kind == "ragnet":
        from .models.ragnet import Ragnet, RagnetConfig

        return Ragnet(msgspec.convert(description.model, RagnetConfig))
    from fumo_priors.scorers.light import Head, HeadConfig

    return Head(msgspec.convert(description.model, HeadConfig))


def optimiser_file(run: Path, step: int) -> Path:
    return run / f"optimiser-{step}.safetensors"


def optimiser_state(optimisers: list[torch.optim.Optimizer], helpers: nn.Module | None) -> State:
    state = {f"helpers/{name}": value for name, value in helpers.state_dict().items()} if helpers else {}
    for number, optimiser in enumerate(optimisers):
        for index, moments in optimiser.state_dict()["state"].items():
            state |= {f"{number}/{index}/{name}": value for name, value in moments.items()}
    return state


def load_optimisers(optimisers: list[torch.optim.Optimizer], helpers: nn.Module | None, file: Path) -> None:
    try:
        state = load_file(file)
    except (OSError, SafetensorError):
        raise FumoError(f"{file} is missing or damaged, so this run can be used but not continued.") from None
    if helpers:
        helpers.load_state_dict({name: state.pop(f"helpers/{name}") for name in helpers.state_dict()})
    moments: list[dict[int, dict[str, Tensor]]] = [{} for _ in optimisers]
    for key, value in state.items():
        number, index, name = key.split("/")
        parameter = optimisers[int(number)].param_groups[0]["params"][int(index)]
        # The fused kernel walks memory, so a moment must be laid out like its parameter.
        laid_out = torch.empty_like(parameter).copy_(value) if value.ndim else value.clone()
        moments[int(number)].setdefault(int(index), {})[name] = laid_out
    for optimiser, ours in zip(optimisers, moments, strict=True):
        optimiser.load_state_dict(optimiser.state_dict() | {"state": ours})


def _save(files: dict[Path, tuple[State, dict[str, str]]]) -> None:
    """Write them all, with their metadata, and only then give them their names, the first one last."""
    with ExitStack() as stack:
        for file, (state, metadata) in files.items():
            partial = stack.enter_context(replacing(file))
            partial.touch()
            mode = partial.stat().st_mode  # safetensors would leave the file readable by its owner alone.
            try:
                save_file({name: value.detach().cpu().contiguous() for name, value in state.items()}, partial, metadata)
            except SafetensorError as error:
                raise FumoError(f"Cannot write {file}: {error}") from None
            partial.chmod(mode)
            flush_to_disk(partial)
