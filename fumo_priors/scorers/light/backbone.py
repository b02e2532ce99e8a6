"""The frozen half of the light scorer and remover: DINOv2 features and plain pixel statistics on one grid."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...images.pixels import resize
from ...runtime.devices import best_device, has_bfloat16
from ...settings import Shape
from .dinov2 import Dinov2

PIXEL_CHANNELS = 12
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Backbone(nn.Module):
    def __init__(self, folder: Path, layers: tuple[int, ...], tokens: int) -> None:
        super().__init__()
        self.model = Dinov2(folder, max(layers), best_device())
        self.layers, self.tokens = layers, tokens
        self.deep_channels = len(layers) * self.model.width
        self.channels = self.deep_channels + PIXEL_CHANNELS

    def grid(self, shape: Shape) -> Shape:
        """About `tokens` cells in the photo's proportions, so that every photo costs the same."""
        rows = min(self.tokens, max(1, round(math.sqrt(self.tokens * shape[0] / shape[1]))))
        return rows, max(1, round(self.tokens / rows))

    def forward(self, image: np.ndarray) -> Tensor:
        """(rows, columns, channels) float32 for an (H, W, 3) uint8 photo."""
        return self.features(self.shrink(image))

    def shrink(self, image: np.ndarray) -> np.ndarray:
        rows, columns = self.grid(image.shape[:2])
        return resize(image, (rows * self.model.patch, columns * self.model.patch))

    @torch.no_grad()
    def deep_features(self, images: Tensor, grid: Sequence[int]) -> Tensor:
        """(B, rows, columns, deep_channels) float32 for (B, 3, H, W) in [0, 1], which are resized to fit the grid."""
        if (size := tuple(side * self.model.patch for side in grid)) != images.shape[2:]:
            images = F.interpolate(images, size, mode="bilinear")
        mean, spread = (images.new_tensor(values)[:, None, None] for values in (_IMAGENET_MEAN, _IMAGENET_STD))
        states = self.model((images - mean) / spread)
        deep = [F.layer_norm(states[layer - 1][:, 1:], [self.model.width]) for layer in self.layers]
        return torch.cat(deep, dim=2).unflatten(1, tuple(grid))

    @torch.no_grad()
    def features(self, shrunk: np.ndarray) -> Tensor:
        cell = self.model.patch
        rows, columns = (side // cell for side in shrunk.shape[:2])
        pixels = torch.tensor(shrunk, device=self.model.device) / 255
        with torch.autocast(pixels.device.type, torch.bfloat16, enabled=has_bfloat16(pixels.device)):
            deep = self.deep_features(pixels.permute(2, 0, 1)[None], (rows, columns))

        # The backbone is trained to ignore exposure and haze, which are the plainest signs of a reflection.
        cells = pixels.reshape(rows, cell, columns, cell, 3).transpose(1, 2).reshape(rows * columns, -1, 3)
        plain = [4 * (value - 0.4) for value in (cells.mean(1), cells.amin(1), cells.amax(1))]
        plain.append(torch.log(cells.std(1) + 0.004) + 3)
        return torch.cat([deep.flatten(0, 2), *plain], dim=1).reshape(rows, columns, -1)
