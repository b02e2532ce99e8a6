"""Running a removal model on one whole image, as validation and removal both do."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.nn import functional as F

from fumo_priors.evidence import Evidence
from fumo_priors.images import fit_short_side, resize
from fumo_priors.maps import intensity_map, lowpass, residual_of, to_levels
from fumo_priors.scorers.devices import uses_bfloat16
from fumo_priors.settings import MapSettings

from .augment import Example
from .data import collate
from .models import Images, RemovalModel, model_inputs
from .settings import DataSettings

_TILE_IN_CROPS = 2  # A tile's area in training crops, so that an ordinary photo is one tile.


@dataclass
class Prepared:
    photo: np.ndarray  # (H, W, 3) uint8 at source size.
    working: np.ndarray  # The same at the working size.
    inputs: Example


def working_maps(trained_on: MapSettings, data: DataSettings) -> MapSettings:
    """The map settings of a run's stores, with the short side that its model works at."""
    return replace(trained_on, size=data.usual_side or trained_on.size)


def tile_side(data: DataSettings) -> int:
    """A model that trained on many scales sees a photo whole at its working size."""
    return max(data.crop or 0, data.usual_side or 0)


def prepare(photo: np.ndarray, prior: Evidence | np.ndarray | None, maps: MapSettings) -> Prepared:
    """`prior` is the (H, W, 3) uint8 photo's evidence or an (h, w) intensity map, or None if the model reads none."""
    size = fit_short_side(photo.shape[:2], maps.size)
    working = resize(photo, size)
    inputs = {"mixed": working / np.float32(255)}
    if prior is not None:
        if isinstance(prior, Evidence):
            prior = intensity_map(working if working.size < photo.size else photo, prior, maps, size)
        # In whole levels, as a store keeps it and as training saw it.
        inputs["intensity"] = to_levels(resize(prior, size).clip(0, 1))[..., None] / np.float32(255)
        inputs["residual"] = residual_of(working, lowpass(working, maps.residual_levels))
    return Prepared(photo, working, inputs)


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=uses_bfloat16(device, precision))


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """`eval()`, after which each part goes back to its own mode."""
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@torch.no_grad()
def restore(model: RemovalModel, images: Example, crop: int, precision: str) -> Example:
    """The one pad, tile, run, clamp and unpad wrapper. Gives the outputs as (H, W, C) float32 in [0, 1].

    `images` are the `inputs` of `prepare`, and `crop` is the run's `tile_side`.
    """
    device = next(model.parameters()).device
    inputs = model_inputs({name: image.to(device) for name, image in collate([images]).items()})
    height, width = images["mixed"].shape[:2]
    short = min(height, width, round(math.sqrt(_TILE_IN_CROPS) * crop))
    long = _TILE_IN_CROPS * crop**2 // max(short, crop)
    limits = (short, long) if height <= width else (long, short)

    totals: Images = {}
    spans = (_spans(side, limit, crop // 4) for side, limit in zip((height, width), limits, strict=True))
    for (rows, down), (columns, across) in itertools.product(*spans):
        with autocast(device, precision):
            outputs = _run_padded(model, {name: image[..., rows, columns] for name, image in inputs.items()})
        weight = (down[:, None] * across).to(device)
        for name, output in outputs.items():
            if name not in totals:
                totals[name] = torch.zeros(output.shape[1], height, width, device=device)
            totals[name][:, rows, columns] += output[0] * weight
    return {name: total.clamp_(0, 1).permute(1, 2, 0).contiguous().cpu().numpy() for name, total in totals.items()}


def to_uint8(image: np.ndarray) -> np.ndarray:
    """(H, W, 3) from (H, W, 3 or 1) float in [0, 1]."""
    return np.rint(np.broadcast_to(image, (*image.shape[:2], 3)) * 255).astype(np.uint8)


def _spans(side: int, limit: int, overlap: int) -> list[tuple[slice, Tensor]]:
    """Equal tiles along a side, with weights that fade across the overlaps and sum to one."""
    count = 1 if side <= limit else math.ceil((side - overlap) / (limit - overlap))
    length = math.ceil((side + (count - 1) * overlap) / count)
    places = [slice(start, start + length) for start in np.linspace(0, side - length, count).round().astype(int)]
    ramp = torch.arange(1.0, length + 1)
    fade, total = torch.minimum(ramp, ramp.flip(0)), torch.zeros(side)
    for place in places:
        total[place] += fade
    return [(place, fade / total[place]) for place in places]


def _run_padded(model: RemovalModel, inputs: Images) -> Images:
    height, width = inputs["mixed"].shape[2:]
    # At least two cells at the coarsest level, since a norm needs more than one.
    below, right = (max(2 * model.multiple - side, -side % model.multiple) for side in (height, width))
    padded = {name: F.pad(image, (0, right, 0, below), mode="replicate") for name, image in inputs.items()}
    return {name: output[..., :height, :width] for name, output in model(padded).items()}
