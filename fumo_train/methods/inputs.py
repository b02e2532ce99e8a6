"""The one way from a batch to a network's inputs, and from its outputs to images by name."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fumo_priors import FumoError
from fumo_priors.interface import high_frequency
from fumo_priors.interface.models import uses_bfloat16

Images = dict[str, Tensor]  # By name, each (B, C, H, W).
CURVE = "curve"  # An output of nine channels for `along_curve`, which removal applies to the photo at its own size.


def along_curve(image: Any, dark: Any, middle: Any, bright: Any) -> Any:
    """Arrays or tensors in [0, 1], each changed by a parabola with these three control values."""
    constant, linear, square = curve_terms(dark, middle, bright)
    return constant + image * (linear + image * square)


def curve_terms(dark: Any, middle: Any, bright: Any) -> tuple[Any, Any, Any]:
    """That curve as a polynomial, lowest power first."""
    return dark, 1 + 2 * (middle - dark), dark - 2 * middle + bright


def model_inputs(images: Images, extra: Sequence[str] = ()) -> Images:
    """`mixed`, `extra` and any priors, with the two views of `residual`, which are scaled over each whole sample."""
    if "residual" not in images:
        return {name: images[name] for name in ("mixed", *extra)}
    residual = images["residual"]
    low, high = (extreme((1, 2, 3), keepdim=True) for extreme in (residual.amin, residual.amax))
    return {name: images[name] for name in ("mixed", "intensity", "residual", *extra)} | {
        "high_frequency": high_frequency(residual.permute(0, 2, 3, 1))[:, None],
        "scaled_residual": (residual - low) / (high - low).clamp(min=1e-6),
    }


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=uses_bfloat16(device, precision))


def run_network(network: nn.Module, images: Images, extra: Sequence[str] = ()) -> Images:
    return named_outputs(network(model_inputs(images, extra)))


def named_outputs(outputs: Images | Tensor) -> Images:
    """In [0, 1] before clamping: `result`, and whatever else the network estimates."""
    return {"result": outputs} if isinstance(outputs, Tensor) else outputs


def run_padded(model: nn.Module, inputs: Images) -> Images:
    (height, width), multiple = inputs["mixed"].shape[2:], getattr(model, "multiple", 1)
    # At least two cells at the coarsest level, since a norm needs more than one.
    below, right = (max(2 * multiple - side, -side % multiple) for side in (height, width))
    padded = {name: F.pad(image, (0, right, 0, below), mode="replicate") for name, image in inputs.items()}
    try:
        outputs = named_outputs(model(padded))
    except RuntimeError as error:
        if multiple == 1 and "size" in str(error).lower():
            error.add_note(f"The photo is {width}×{height}. Does the network lack a `multiple` for its sides?")
        raise
    # A network may give its losses other things too, such as features.
    images = {name: one for name, one in outputs.items() if _is_like(one, padded["mixed"])}
    if "result" not in images or images["result"].shape[1] != 3:
        raise FumoError("A network must give a `result` with the shape of `mixed`. Does it lack a `multiple`?")
    return {name: image[..., :height, :width] for name, image in images.items()}


def _is_like(output: object, image: Tensor) -> bool:
    return isinstance(output, Tensor) and output.shape[2:] == image.shape[2:]
