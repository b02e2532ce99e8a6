"""RAGNet: estimate the reflection, then let it guide the recovery of the scene."""

import torch
from msgspec import Struct
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ..settings import RagnetSettings
from . import Images, RemovalModel
from .cells import SUMMARY_CHANNELS, spread, summarise


class RagnetConfig(Struct):
    widths: tuple[int, ...]
    depths: tuple[int, ...]
    from_input: bool
    normalised: bool = True
    cell: int = 1
    unveil: bool = False


def sample_norm(width: int) -> nn.Module:
    """What batch norm does to a batch of one, so that the batch size changes nothing."""
    return nn.GroupNorm(width, width)


def keep_signal(network: nn.Module) -> None:
    """He initialisation. With no norm, the default would fade out over many layers."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        elif isinstance(layer, nn.ConvTranspose2d):  # Its windows do not overlap, and no ReLU follows.
            nn.init.normal_(layer.weight, std=layer.in_channels**-0.5)


class Encoder(nn.Module):
    """VGG-19's shape. Gives each level's features, finest first."""

    def __init__(self, config: RagnetConfig, channels: int) -> None:
        super().__init__()
        self.levels = nn.ModuleList()
        for before, width, depth in zip((channels, *config.widths), config.widths, config.depths, strict=False):
            convolutions = [nn.Conv2d(width if layer else before, width, 3, padding=1) for layer in range(depth)]
            self.levels.append(nn.Sequential(*(part for one in convolutions for part in (one, nn.ReLU(inplace=True)))))
        keep_signal(self)

    def forward(self, image: Tensor) -> list[Tensor]:
        features: list[Tensor] = []
        for level in self.levels:
            features.append(level(F.max_pool2d(features[-1], 2) if features else image))
        return features


class PartialConv(nn.Conv2d):
    def __init__(self, before: int, after: int) -> None:
        super().__init__(before, after, 3, padding=1)

    def masked(self, features: Tensor, mask: Tensor) -> Tensor:
        """The convolution of `features` ∘ `mask`, divided by the mask's mean over each window and all channels."""
        assert self.bias is not None
        share = F.avg_pool2d(mask.mean(1, keepdim=True, dtype=torch.float32), 3, stride=1, padding=1)
        convolved = F.conv2d(features * mask, self.weight, padding=1)
        return (convolved / share.where(share > 0, 1) + self.bias[:, None, None]).to(convolved.dtype)


class DecoderBlock(nn.Module):
    def __init__(self, before: int, skip: int, after: int, depth: int, guided: bool, normalised: bool) -> None:
        super().__init__()
        norm = sample_norm if normalised else nn.Identity
        self.up = nn.ConvTranspose2d(before, skip, 2, stride=2)
        outputs = [2 * skip] * (depth - 1) + [after]
        self.first = PartialConv(2 * skip, outputs[0])
        layers = [norm(outputs[0]), nn.ReLU(inplace=True)]
        for width in outputs[1:]:
            layers += [nn.Conv2d(2 * skip, width, 3, padding=1), norm(width), nn.ReLU(inplace=True)]
        self.rest = nn.Sequential(*layers)
        if guided:
            self.mask = nn.Sequential(
                nn.Conv2d(3 * skip, 3 * skip, 1), nn.ReLU(inplace=True), nn.Conv2d(3 * skip, 2 * skip, 1), nn.Sigmoid()
            )

    def forward(self, state: Tensor, mixed: Tensor, reflection: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The next state, and the (B, 2 × skip, h, w) mask [M_diff, M_dec] if `reflection` guides it."""
        state = self.up(state)
        if reflection is None:
            return self.rest(self.first(torch.cat([mixed, state], dim=1))), None
        mask = self.mask(torch.cat([state, mixed, reflection], dim=1))
        return self.rest(self.first.masked(torch.cat([mixed - reflection, state], dim=1), mask)), mask


class Decoder(nn.Module):
    def __init__(self, config: RagnetConfig, guided: bool) -> None:
        super().__init__()
        widths, self.blocks = config.widths, nn.ModuleList()
        before = widths[-1]
        for level in reversed(range(len(widths) - 1)):
            after = widths[max(0, level - 1)]
            self.blocks.append(
                DecoderBlock(before, widths[level], after, config.depths[level], guided, config.normalised)
            )
            before = after
        if not config.normalised:
            keep_signal(self.blocks)
        self.head = nn.Conv2d(before, 6 if guided and config.unveil else 3, 1)
        self.checkpointed = False

    def forward(self, mixed: list[Tensor], reflection: list[Tensor] | None = None) -> tuple[Tensor, list[Tensor]]:
        """The head's raw (B, 3 or 6, H, W), and the masks, coarsest first."""
        state, masks = mixed[-1] - reflection[-1] if reflection else mixed[-1], []
        for block, level in zip(self.blocks, reversed(range(len(mixed) - 1)), strict=True):
            arguments = (state, mixed[level], reflection[level] if reflection else None)
            state, mask = checkpoint(block, *arguments, use_reentrant=False) if self.checkpointed else block(*arguments)
            masks.append(mask)
        return self.head(state).float(), masks


class Ragnet(RemovalModel):
    needs_priors = False

    def __init__(self, config: RagnetConfig) -> None:
        super().__init__()
        self.config = config
        self.multiple = config.cell * 2 ** (len(config.widths) - 1)
        channels = SUMMARY_CHANNELS if config.cell > 1 else 3
        self.reflection_encoder, self.reflection_decoder = Encoder(config, channels), Decoder(config, guided=False)
        self.mixed_encoder, self.guide_encoder = Encoder(config, channels), Encoder(config, 3)
        self.scene_decoder = Decoder(config, guided=True)
        if config.from_input:
            for parameter in self.scene_decoder.head.parameters():
                nn.init.zeros_(parameter)

    def separate(self, mixed: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The (B, 3, H, W) scene and the reflection in each cell, 1 being white, and the masks, coarsest first."""
        cell = self.config.cell
        seen = (summarise(mixed, cell) if cell > 1 else mixed).contiguous(memory_format=torch.channels_last)
        reflection = self.reflection_decoder(self.reflection_encoder(seen))[0].sigmoid()
        raw, masks = self.scene_decoder(self.mixed_encoder(seen), self.guide_encoder(reflection))
        if self.config.unveil:
            return unveiled(mixed, raw, cell), reflection, masks
        scene = spread(raw, cell)
        return (scene + mixed.logit(eps=1e-3) if self.config.from_input else scene).sigmoid(), reflection, masks

    def forward(self, inputs: Images) -> Images:
        scene, reflection, masks = self.separate(inputs["mixed"])
        finest_difference_mask = masks[-1].chunk(2, dim=1)[0].mean(1, keepdim=True)
        estimates = {"reflection": reflection, "mask": finest_difference_mask}
        return {"result": scene} | {name: spread(one, self.config.cell) for name, one in estimates.items()}

    def enable_gradient_checkpointing(self) -> None:
        self.reflection_decoder.checkpointed = self.scene_decoder.checkpointed = True


def unveiled(mixed: Tensor, losses: Tensor, cell: int) -> Tensor:
    """The unclamped T of M = 1 − (1 − γT)(1 − R), from each cell's −log(1 − R) and −log γ as (B, 6, h, w).

    Unlike a change to the photo's values, these are smooth across the scene's own edges.
    """
    veil, dimming = losses.chunk(2, dim=1)
    gain = (veil + dimming).exp()
    return torch.addcmul(spread(dimming.exp() - gain, cell), spread(gain, cell), mixed)


def new_ragnet(settings: RagnetSettings, crop: int) -> Ragnet:
    cell, multiple = int(settings.cell), 2 ** (len(settings.widths) - 1)
    while cell > 1 and (crop % (cell * multiple) or crop < 2 * cell * multiple):
        cell //= 2
    unveil = settings.from_input and settings.unveil
    return Ragnet(
        RagnetConfig(settings.widths, settings.depths, settings.from_input, settings.normalised, cell, unveil)
    )


def discriminator(width: int) -> nn.Sequential:
    """From a mixed image and a scene as (B, 6, H, W) to (B, 1, h, w) logits of being real."""
    layers: list[nn.Module] = []
    for before in (6, width, width):
        layers += [nn.Conv2d(before, width, 4, stride=2, padding=1), sample_norm(width), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Conv2d(width, 1, 4, padding=1))
