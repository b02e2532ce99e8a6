"""Losses on (B, 3, H, W) images in [0, 1]. Each gives (B,), so that a batch is the mean of its samples."""

import contextlib
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fumo_priors import FumoError


def l1(first: Tensor, second: Tensor) -> Tensor:
    return sample_mean((first - second).abs())


def decibels(first: Tensor, second: Tensor) -> Tensor:
    """The squared error in dB above a PSNR of 50. Unlike L1, it minds harm to a nearly clean photo."""
    return 10 * (1 + 1e5 * sample_mean((first - second).square())).log10()


def sobel(first: Tensor, second: Tensor) -> Tensor:
    """L1 of the difference in the x gradients, plus the same in y. By slices, which autocast leaves in float32."""
    difference = F.pad(first - second, (1, 1, 1, 1), mode="replicate")
    total = []
    for image in (difference, difference.transpose(2, 3)):
        across = image[..., 2:] - image[..., :-2]
        total.append(sample_mean((across[:, :, :-2] + 2 * across[:, :, 1:-1] + across[:, :, 2:]).abs()))
    return total[0] + total[1]


class Lpips(nn.Module):
    """LPIPS on AlexNet, from torchmetrics."""

    def __init__(self) -> None:
        from torchmetrics.image import LearnedPerceptualImagePatchSimilarity
        from torchvision.models import AlexNet_Weights

        super().__init__()
        download(AlexNet_Weights.IMAGENET1K_V1, "LPIPS needs AlexNet's weights")
        # The metric itself keeps every score that it has seen, and refuses the unclamped images of training.
        self.network = LearnedPerceptualImagePatchSimilarity("alex").net.requires_grad_(False)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """Through its layers, since its own `forward` defines a class, which torch.compile cannot trace."""
        network: Any = self.network
        states, distances = [network.scaling_layer(2 * image - 1) for image in (first, second)], []
        for layers, weigh in zip(network.net.children(), network.lins, strict=True):
            states = [layers(state) for state in states]
            ours, theirs = (state / (state.float().square().sum(1, keepdim=True) + 1e-8).sqrt() for state in states)
            distances.append(sample_mean(weigh((ours - theirs).square())))
        return torch.stack(distances).sum(0)


def download(weights: Any, need: str) -> Path:
    path = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
    if not path.exists():
        try:
            with contextlib.redirect_stdout(sys.stderr):
                weights.get_state_dict(check_hash=True)
        except (OSError, RuntimeError) as error:
            raise FumoError(
                f"{need}, and they cannot be downloaded ({error}). Fetch {weights.url} elsewhere and save it as {path}."
            ) from None
    return path


def sample_mean(values: Tensor) -> Tensor:
    return values.mean((1, 2, 3), dtype=torch.float32)
