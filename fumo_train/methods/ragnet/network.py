"""The paper's RAGNet: estimate the reflection, then let it guide the recovery of the scene."""

import torch
from msgspec import Struct
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ..inputs import Images


class RagnetConfig(Struct):
    widths: tuple[int, ...]
    depths: tuple[int, ...]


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


def decoder_blocks(config: RagnetConfig, guided: bool, normalised: bool = True) -> nn.ModuleList:
    """Coarsest first."""
    widths, blocks, before = config.widths, nn.ModuleList(), config.widths[-1]
    for level in reversed(range(len(widths) - 1)):
        after = widths[max(0, level - 1)]
        blocks.append(DecoderBlock(before, widths[level], after, config.depths[level], guided, normalised))
        before = after
    return blocks


class Decoder(nn.Module):
    def __init__(self, blocks: nn.ModuleList, width: int, outputs: int = 3) -> None:
        super().__init__()
        self.blocks, self.head, self.checkpointed = blocks, nn.Conv2d(width, outputs, 1), False

    def forward(
        self, state: Tensor, mixed: list[Tensor], reflection: list[Tensor] | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """The head's raw (B, outputs, H, W), and the masks, coarsest first."""
        masks = []
        for block, level in zip(self.blocks, reversed(range(len(mixed) - 1)), strict=True):
            arguments = (state, mixed[level], reflection[level] if reflection else None)
            state, mask = checkpoint(block, *arguments, use_reentrant=False) if self.checkpointed else block(*arguments)
            masks.append(mask)
        return self.head(state).float(), masks


class Ragnet(nn.Module):
    cell = 1  # The side, in pixels, of one element of its reflection estimate.

    def __init__(self, config: RagnetConfig, channels: int = 3) -> None:
        super().__init__()
        self.config, self.multiple = config, 2 ** (len(config.widths) - 1)
        self.reflection_encoder, self.reflection_decoder = Encoder(config, channels), self.new_decoder(guided=False)
        self.mixed_encoder, self.guide_encoder = Encoder(config, channels), Encoder(config, 3)
        self.scene_decoder = self.new_decoder(guided=True)

    def new_decoder(self, guided: bool) -> Decoder:
        return Decoder(decoder_blocks(self.config, guided), self.config.widths[0])

    def encode(self, seen: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The estimated reflection, and the features of the mixed image and of that estimate."""
        seen = seen.contiguous(memory_format=torch.channels_last)
        features = self.reflection_encoder(seen)
        reflection = self.reflection_decoder(features[-1], features)[0].sigmoid()
        return reflection, self.mixed_encoder(seen), self.guide_encoder(reflection)

    def separate(self, mixed: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The (B, 3, H, W) scene and the reflection, 1 being white, and the masks, coarsest first."""
        reflection, ours, theirs = self.encode(mixed)
        scene, masks = self.scene_decoder(ours[-1], ours, theirs)
        return scene.sigmoid(), reflection, masks

    def forward(self, inputs: Images) -> Images:
        scene, reflection, masks = self.separate(inputs["mixed"])
        finest_difference_mask = masks[-1].chunk(2, dim=1)[0].mean(1, keepdim=True)
        return {"result": scene, "reflection": reflection, "mask": finest_difference_mask}

    def enable_gradient_checkpointing(self) -> None:
        self.reflection_decoder.checkpointed = self.scene_decoder.checkpointed = True


def discriminator(width: int) -> nn.Sequential:
    """From a mixed image and a scene as (B, 6, H, W) to (B, 1, h, w) logits of being real."""
    layers: list[nn.Module] = []
    for before in (6, width, width):
        layers += [nn.Conv2d(before, width, 4, stride=2, padding=1), sample_norm(width), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Conv2d(width, 1, 4, padding=1))
