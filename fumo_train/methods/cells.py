"""Working on square cells of pixels, which lets a network that a CPU can train still see how sharp a photo is."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

SUMMARY_CHANNELS = 11


def summarise(image: Tensor, cell: int) -> Tensor:
    """(B, 11, H / cell, W / cell), roughly in [−2, 2], of (B, 3, H, W) in [0, 1].

    Each cell's mean, brightest and darkest colour, and its detail at two scales: a veil lifts the darkest, and a
    defocused reflection adds no fine detail.
    """
    colours = torch.cat([_pool(image, cell, reduce) for reduce in (torch.mean, torch.amax, torch.amin)], dim=1)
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
    """Bilinearly, from cells back to float32 pixels. As matrices, its gradient is far faster than `interpolate`'s."""
    if cell == 1:
        return cells
    down, across = (
        F.interpolate(torch.eye(side, device=cells.device)[None], scale_factor=cell, mode="linear")[0]
        for side in cells.shape[2:]
    )
    with torch.autocast(cells.device.type, enabled=False):
        return down.T @ (cells.float() @ across)


def _pool(image: Tensor, cell: int, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Whole rows first, which vectorises where `max_pool2d` does not."""
    return reduce(reduce(image.unflatten(2, (-1, cell)), 3).unflatten(3, (-1, cell)), 4)
