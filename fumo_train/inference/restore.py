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

from fumo_priors.interface import MapSettings, Shape, fit_long_side, fit_short_side, resize, resize_extra
from fumo_priors.interface.models import Prior, prior_maps

from ..data.augment import Example
from ..data.loader import collate
from ..methods.base import Method
from ..methods.inputs import CURVE, Images, autocast, model_inputs, run_padded
from ..methods.published import Published
from ..settings import DataSettings
from .full_resolution import apply_curve, carry

_TILE_IN_CROPS = 2  # A tile's area in training crops, so that an ordinary photo is one tile.
_MOST_ASPECT = 12  # More than a phone's panorama has.


@dataclass
class Prepared:
    photo: np.ndarray  # (H, W, 3) uint8 at source size.
    working: np.ndarray  # The same at the working size.
    inputs: Example


def working_maps(trained_on: MapSettings, data: DataSettings) -> MapSettings:
    """The map settings of a run's stores, with the short side that its model works at."""
    return replace(trained_on, size=data.usual_side or trained_on.size)


def prepare(photo: np.ndarray, prior: Prior | None, maps: MapSettings, extra: Example | None, tiled: bool) -> Prepared:
    """`prior` is the (H, W, 3) uint8 photo's evidence or an (h, w) intensity map, or None if the model reads none.

    `extra` has the user's own maps, at any size.
    """
    working = resize(photo, _working_size(photo.shape[:2], maps.size, tiled))
    priors = {} if prior is None else prior_maps(working, prior, maps)
    for name, values in (extra or {}).items():
        priors[name] = np.atleast_3d(resize_extra(values, working.shape[:2])).astype(np.float32)
    return Prepared(photo, working, {"mixed": working / np.float32(255)} | priors)


def _working_size(shape: Shape, short_side: int | str, tiled: bool) -> Shape:
    """A strip that is run whole gets a smaller one, as attention's cost grows with the square of its length."""
    if not tiled and isinstance(short_side, int) and max(shape) > _MOST_ASPECT * min(shape):
        return fit_long_side(shape, _MOST_ASPECT * short_side)
    return fit_short_side(shape, short_side)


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
def restore(method: Method, images: Example, precision: str) -> Example:
    """The one pad, tile, run, clamp and unpad wrapper, from `prepare`'s inputs to (H, W, C) float32 in [0, 1]."""
    model = method.network
    device = next(model.parameters()).device
    inputs = model_inputs(_as_batch(method, images), method.extra())
    height, width = images["mixed"].shape[:2]
    # A model that trained on many scales sees a photo whole at its working size.
    crop = max(method.data.crop or 0, method.data.usual_side or 0) if method.tiled else max(height, width)
    short = min(height, width, round(math.sqrt(_TILE_IN_CROPS) * crop))
    long = _TILE_IN_CROPS * crop**2 // max(short, crop)
    limits = (short, long) if height <= width else (long, short)

    totals: Images = {}
    spans = (_spans(side, limit, crop // 4) for side, limit in zip((height, width), limits, strict=True))
    for (rows, down), (columns, across) in itertools.product(*spans):
        with autocast(device, precision):
            outputs = run_padded(model, {name: image[..., rows, columns] for name, image in inputs.items()})
        weight = (down[:, None] * across).to(device)
        for name, output in outputs.items():
            if name not in totals:
                totals[name] = torch.zeros(output.shape[1], height, width, device=device)
            totals[name][:, rows, columns] += output[0] * weight
    return {name: _as_array(total, name) for name, total in totals.items()}


def prepare_as_published(photo: np.ndarray, prior: Prior | None, maps: MapSettings, published: Published) -> Prepared:
    intensity = None if prior is None else prior_maps(photo, prior, maps)["intensity"][..., 0]
    photo, priors = published.shrink(photo, intensity)
    return Prepared(photo, photo, {"mixed": photo / np.float32(255)} | priors)


@torch.no_grad()
def restore_as_published(method: Method, images: Example, precision: str, published: Published) -> Example:
    batch = _as_batch(method, images)
    with autocast(batch["mixed"].device, precision):
        return {name: _as_array(image[0], name) for name, image in published.run(method.network, batch).items()}


def _as_batch(method: Method, images: Example) -> Images:
    device = next(method.network.parameters()).device
    return method.laid_out({name: image.to(device) for name, image in collate([images]).items()})


def _as_array(image: Tensor, name: str) -> np.ndarray:
    return (image if name == CURVE else image.clamp(0, 1)).float().permute(1, 2, 0).contiguous().cpu().numpy()


def at_full_size(prepared: Prepared, outputs: Example, strength: float = 1.0, name: str = "result") -> np.ndarray:
    """That output as (H, W, 3) uint8, at the photo's own size."""
    if name == "result" and CURVE in outputs:
        return apply_curve(prepared.photo, strength * outputs[CURVE])
    return carry(prepared.photo, prepared.working, outputs[name], strength)


def estimates(outputs: Example, *left_out: str) -> Example:
    """What a network estimates besides its result, as (h, w, 3) uint8."""
    return {name: to_uint8(one) for name, one in outputs.items() if name not in ("result", CURVE, *left_out)}


def to_uint8(image: np.ndarray) -> np.ndarray:
    """(H, W, 3) from (H, W, C) float in [0, 1]. Unless C is 3, it shows the first channel in grey."""
    image = image if image.shape[2] == 3 else image[..., :1]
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
