"""Working on square cells of pixels, which lets a network that a CPU can train still see how sharp a photo is."""

import torch
from torch import Tensor
from torch.nn import functional as F

SUMMARY_CHANNELS = 11


def summarise(image: Tensor, cell: int) -> Tensor:
    """(B, 11, H / cell, W / cell), roughly in [−2, 2], of (B, 3, H, W) in [0, 1].

    Each cell's mean, brightest and darkest colour, and its detail at two scales: a veil lifts the darkest, and a
    defocused reflection adds no fine detail.
    """
    colours = torch.cat([average(image, cell), F.max_pool2d(image, cell), -F.max_pool2d(-image, cell)], dim=1)
    grey, details = image.mean(1, keepdim=True), []
    for side in (cell, cell // 2):
        halved = average(grey, 2)
        detail = average((grey - F.interpolate(halved, scale_factor=2)).abs(), side)
        details.append((detail + 1e-3).log() + 5)
        grey = halved
    return torch.cat([4 * colours - 2, *details], dim=1)


def average(image: Tensor, cell: int) -> Tensor:
    return F.avg_pool2d(image, cell) if cell > 1 else image


def spread(cells: Tensor, cell: int) -> Tensor:
    """Smoothly, from cells back to pixels."""
    return F.interpolate(cells, scale_factor=cell, mode="bilinear") if cell > 1 else cells
