"""A run's folder: its weights, what is needed to continue it, and what they were made from."""

import json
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
from fumo_priors.files import replacing
from fumo_priors.settings import MapSettings, ScorerIdentity
from fumo_priors.weights import RUN_FORMAT, read_description

from .settings import Kind, Preset, TrainSettings

RECORD = "run.json"
FROZEN = "frozen.safetensors"


class Description(Struct, kw_only=True):
    """What every weights file says about itself. It names no store's path."""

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


def describe(file: Path) -> Description:
    return msgspec.convert(read_description(file), Description)


def save_weights(model: nn.Module, description: Description, file: Path, frozen: bool = False) -> None:
    """The trained parameters, or else all the rest, which a run saves once."""
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    state = {name: value for name, value in model.state_dict().items() if (name in trained) != frozen}
    if state:
        _save(state, file, {"fumo": json.dumps(msgspec.to_builtins(description))})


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


def save_optimisers(optimisers: list[torch.optim.Optimizer], helpers: nn.Module | None, file: Path) -> None:
    state = {f"helpers/{name}": value for name, value in helpers.state_dict().items()} if helpers else {}
    for number, optimiser in enumerate(optimisers):
        for index, moments in optimiser.state_dict()["state"].items():
            state |= {f"{number}/{index}/{name}": value for name, value in moments.items()}
    _save(state, file, {"format": str(RUN_FORMAT)})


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


def _save(state: dict[str, Tensor], file: Path, metadata: dict[str, str]) -> None:
    with replacing(file, durable=True) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors would leave the file readable by its owner alone.
        try:
            save_file({name: value.detach().cpu().contiguous() for name, value in state.items()}, partial, metadata)
        except SafetensorError as error:
            raise FumoError(f"Cannot write {file}: {error}") from None
        partial.chmod(mode)
