"""Running a removal model on one whole image: the one pad, tile, run, clamp and unpad wrapper."""

import itertools
import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fumo_priors.scorers.devices import has_bfloat16

from .augment import Example
from .data import collate
from .models import Images, RemovalModel, model_inputs

_TILE_IN_CROPS = 2  # A tile's area in training crops, so that an ordinary photo is one tile.


def autocast(device: torch.device, precision: str) -> torch.autocast:
    enabled = precision == "bfloat16" or (precision == "auto" and has_bfloat16(device))
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


@torch.no_grad()
def restore(model: RemovalModel, images: Example, crop: int, precision: str) -> Example:
    """The model's outputs as (H, W, C) float32 in [0, 1].

    `images` has (H, W, C) float32 `mixed`, and `intensity` and `residual` if the model needs priors.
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
