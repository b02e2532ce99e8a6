"""The light remover's network. It gives a smooth field of tone curves, so it can never invent or blur detail."""

import torch
from msgspec import Struct
from torch import Tensor, nn
from torch.nn import functional as F

from fumo_priors.interface.light import attend, load_backbone, pin_backbone

from ..cells import SUMMARY_CHANNELS, average, spread, summarise
from ..inputs import CURVE, Images, along_curve

_CELL = 4
_SECOND_VIEW = 2 / 3
_HEADS, _SEMANTIC_WIDTH = 4, 384
_DROPPED_FEATURES = 0.25  # Or it would learn its few scenes by heart.


class NetworkConfig(Struct):
    backbone: str
    revision: str
    layers: tuple[int, ...]
    widths: tuple[int, ...]


class Block(nn.Module):
    """A residual block that also sees the whole photo's mean."""

    def __init__(self, width: int, dilation: int = 1) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation)
        self.whole_photo = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.second = nn.Conv2d(width, width, 3, padding=1)
        nn.init.zeros_(self.second.weight)

    def forward(self, state: Tensor) -> Tensor:
        whole = self.whole_photo(state.mean((2, 3)))[..., None, None]
        return state + self.second(F.silu(self.first(state) + whole))


class Attention(nn.Module):
    """Lets a cell compare itself with like ones anywhere, such as the same wall outside the reflection."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        nn.init.zeros_(self.out.weight)

    def forward(self, state: Tensor) -> Tensor:
        attended = attend(self.project(state.flatten(2).mT), _HEADS)
        return state + self.out(attended).mT.unflatten(2, state.shape[2:])


class Network(nn.Module):
    multiple = 16

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config, (fine, middle, coarse) = config, config.widths
        # In a tuple, it is no part of this module, so that no run has to hold a copy of its weights.
        self._backbone = (load_backbone(config.backbone, config.revision, config.layers, tokens=0),)
        self.semantic = nn.Sequential(
            nn.Linear(self._backbone[0].deep_channels, _SEMANTIC_WIDTH), nn.SiLU(), nn.Linear(_SEMANTIC_WIDTH, coarse)
        )
        steps = ((SUMMARY_CHANNELS + 6, fine, 1), (fine, middle, 2), (middle, coarse, 2))
        self.down = nn.ModuleList(nn.Sequential(nn.Conv2d(a, b, 3, stride, 1), nn.SiLU()) for a, b, stride in steps)
        self.bottom = nn.Sequential(*(one for n in (1, 2, 3) for one in (Block(coarse, n), Attention(coarse))))
        self.narrow = nn.ModuleList([nn.Conv2d(coarse, middle, 1), nn.Conv2d(middle, fine, 1)])
        self.up = nn.ModuleList([Block(middle), Block(fine)])
        self.head = nn.Conv2d(fine, 9, 1)
        for parameter in self.head.parameters():  # So that it starts by changing nothing.
            nn.init.zeros_(parameter)

    def forward(self, inputs: Images) -> Images:
        """From `mixed`, and from its `frozen_features` if those are known."""
        mixed = inputs["mixed"].contiguous()  # Arithmetic on three interleaved channels does not vectorise.
        field = self._field(inputs if "deep" in inputs else self.frozen_features(mixed))
        if not self.training:  # A smaller, mirrored view errs elsewhere, so the two together do less harm.
            size = [max(2, round(_SECOND_VIEW * side / self.multiple)) * self.multiple for side in mixed.shape[2:]]
            view = F.interpolate(mixed.flip(3), size, mode="bilinear", antialias=True)
            second = self._field(self.frozen_features(view)).flip(3)
            field = agreed(field, F.interpolate(second, field.shape[2:], mode="bilinear"), average(mixed, _CELL))
        curve = spread(field, _CELL)
        return {"result": along_curve(mixed, *curve.chunk(3, dim=1)), CURVE: curve}

    def frozen_features(self, mixed: Tensor) -> Images:
        """What training does not change: `cells` at 1/4 of the size, and the backbone's `deep` ones at 1/16."""
        deep = self._backbone[0].deep_features(mixed, [side // self.multiple for side in mixed.shape[2:]])
        return {"cells": _cell_features(mixed), "deep": deep.permute(0, 3, 1, 2)}

    def _field(self, features: Images) -> Tensor:
        """(B, 9, H / 4, W / 4) float32: each cell's curves."""
        state, skips = features["cells"].float().contiguous(memory_format=torch.channels_last), []
        for layer in self.down:
            skips.append(state := layer(state))
        deep = F.dropout2d(features["deep"].float(), _DROPPED_FEATURES, self.training).permute(0, 2, 3, 1)
        state = self.bottom(skips.pop() + self.semantic(deep).permute(0, 3, 1, 2))
        for narrow, block in zip(self.narrow, self.up, strict=True):
            state = block(skips.pop() + F.interpolate(narrow(state), scale_factor=2, mode="bilinear"))
        return 0.2 * self.head(state).float().contiguous()


def agreed(first: Tensor, second: Tensor, colours: Tensor) -> Tensor:
    """The mean of two fields of curves, weakened as far as they differ on what to do to these (B, 3, h, w) cells."""
    ours, theirs = (along_curve(colours, *field.chunk(3, dim=1)) - colours for field in (first, second))
    apart, together = (one.square().mean((1, 2, 3), keepdim=True) for one in (ours - theirs, ours + theirs))
    return (first + second) / 2 * (1 - apart / (together + 1e-9)).clamp(min=0)


def _cell_features(mixed: Tensor) -> Tensor:
    """Each cell's summary, and the darkest colour around it at two ranges, which is what a veil lifts."""
    summary = summarise(mixed, _CELL)
    near = -F.max_pool2d(-summary[:, 6:9], 5, 1, 2)
    return torch.cat([summary, near, -F.max_pool2d(-near, 9, 1, 4)], dim=1)


def new_network(backbone: str, revision: str, layers: tuple[int, ...], widths: tuple[int, ...]) -> Network:
    return Network(NetworkConfig(*pin_backbone(backbone, revision), layers, widths))
