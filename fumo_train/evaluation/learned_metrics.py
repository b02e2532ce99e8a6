"""LPIPS, CLIP-IQA and MUSIQ, from torchmetrics and pyiqa."""

import contextlib
import sys
from collections.abc import Callable

import numpy as np
import torch

from fumo_priors import FumoError
from fumo_priors.interface import log
from fumo_priors.interface.models import best_device, where

from ..methods.losses import Lpips
from .metrics import NEED_NO_TARGET

Metric = Callable[[np.ndarray, np.ndarray | None], float]  # Of an image and its truth, both (H, W, 3) uint8.


def load_metric(name: str) -> Metric:
    """`lpips` compares with the truth; `clipiqa` and `musiq` judge the image alone."""
    device = best_device()
    log.info(f"Computing {name} {where(device, 'float32')}.")
    network = Lpips().to(device) if name == "lpips" else _from_pyiqa(name, device)

    @torch.no_grad()
    def metric(image: np.ndarray, truth: np.ndarray | None) -> float:
        images = (image,) if name in NEED_NO_TARGET else (image, truth)
        return float(network(*(torch.tensor(one, device=device).permute(2, 0, 1)[None] / 255 for one in images)))

    return metric


def _from_pyiqa(name: str, device: torch.device) -> torch.nn.Module:
    try:
        import pyiqa
    except ImportError:
        raise FumoError(f"{name} comes from pyiqa. Install fumo's `metrics` extra.") from None
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return pyiqa.create_metric(name, device=device)
    except Exception as error:  # It downloads through several libraries, each with its own errors.
        raise FumoError(
            f"The weights of {name} cannot be had ({error}). Run it once on a machine with internet access, and copy "
            f"{torch.hub.get_dir()} from there."
        ) from None
