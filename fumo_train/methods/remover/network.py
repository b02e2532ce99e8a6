"""The light remover's network. It gives a smooth field of tone curves, so it can never invent or blur detail."""

import torch
from msgspec import Struct
from torch import Tensor, nn
from torch.nn import functional as F

from fumo_priors.interface.light import load_backbone, pin_backbone

from ..cells import SUMMARY_CHANNELS, spread, summarise
from ..inputs import CURVE, Images, along_curve

_CELL = 4
_SECOND_VIEW = 0.7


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


class Network(nn.Module):
    multiple = 16

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config, (fine, middle, coarse) = config, config.widths
        # In a tuple, it is no part of this module, so that no run has to hold a copy of its weights.
        self._backbone = (load_backbone(config.backbone, config.revision, config.layers, tokens=0),)
        self.semantic = nn.Linear(self._backbone[0].deep_channels, coarse)
        steps = ((SUMMARY_CHANNELS + 6, fine, 1), (fine, middle, 2), (middle, coarse, 2))
        self.down = nn.ModuleList(nn.Sequential(nn.Conv2d(a, b, 3, stride, 1), nn.SiLU()) for a, b, stride in steps)
        self.bottom = nn.Sequential(Block(coarse), Block(coarse, 2), Block(coarse, 3))
        self.narrow = nn.ModuleList([nn.Conv2d(coarse, middle, 1), nn.Conv2d(middle, fine, 1)])
        self.up = nn.ModuleList([Block(middle), Block(fine)])
        self.head = nn.Conv2d(fine, 9, 1)
        for parameter in self.head.parameters():  # So that it starts by changing nothing.
            nn.init.zeros_(parameter)

    def forward(self, inputs: Images) -> Images:
        mixed = inputs["mixed"].contiguous()  # Arithmetic on three interleaved channels does not vectorise.
        field = self._field(mixed)
        if not self.training:  # A smaller, mirrored view errs elsewhere, so the mean of the two does less harm.
            size = [max(2, round(_SECOND_VIEW * side / self.multiple)) * self.multiple for side in mixed.shape[2:]]
            second = self._field(F.interpolate(mixed.flip(3), size, mode="bilinear", antialias=True))
            field = (field + F.interpolate(second.flip(3), field.shape[2:], mode="bilinear")) / 2
        curve = spread(field, _CELL)
        return {"result": along_curve(mixed, *curve.chunk(3, dim=1)), CURVE: curve}

    def _field(self, mixed: Tensor) -> Tensor:
        """(B, 9, H / 4, W / 4) float32: each cell's curves."""
        state, skips = _cell_features(mixed).contiguous(memory_format=torch.channels_last), []
        for layer in self.down:
            skips.append(state := layer(state))
        features = self._backbone[0].deep_features(mixed, state.shape[2:])
        state = self.bottom(skips.pop() + self.semantic(features).permute(0, 3, 1, 2))
        for narrow, block in zip(self.narrow, self.up, strict=True):
            state = block(skips.pop() + F.interpolate(narrow(state), scale_factor=2, mode="bilinear"))
        return 0.2 * self.head(state).float().contiguous()


def _cell_features(mixed: Tensor) -> Tensor:
    """Each cell's summary, and the darkest colour around it at two ranges, which is what a veil lifts."""
    summary = summarise(mixed, _CELL)
    near = -F.max_pool2d(-summary[:, 6:9], 5, 1, 2)
    return torch.cat([summary, near, -F.max_pool2d(-near, 9, 1, 4)], dim=1)


def new_network(backbone: str, revision: str, layers: tuple[int, ...], widths: tuple[int, ...]) -> Network:
    return Network(NetworkConfig(*pin_backbone(backbone, revision), layers, widths))
