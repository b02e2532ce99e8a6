"""`train ragnet`: its five losses, and its discriminator's."""

from pathlib import Path
from typing import Any, ClassVar, Literal

import msgspec
import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

from fumo_priors import FumoError
from fumo_priors.interface import Table

from ...data.loader import Batch
from ...settings import SHORT_RUN, Depth, Weight, Width
from ..base import Method
from ..cells import average
from ..losses import decibels, l1
from ..published import Published
from ..registry import register
from .losses import Perceptual, exclusion, mask_loss
from .network import Ragnet, RagnetConfig, discriminator
from .published import published_ragnet
from .small import SmallConfig, SmallRagnet, fitting_cell


class RagnetSettings(Table, frozen=True):
    widths: tuple[Width, Width, Width, Width, Width] = (64, 128, 256, 512, 512)
    depths: tuple[Depth, Depth, Depth, Depth, Depth] = (2, 2, 4, 4, 4)
    # Changing any of the next four gives our variant, and no longer the paper's network.
    from_input: bool = False  # Predict a change to the input, which a short run learns far sooner.
    unveil: bool = False  # With `from_input`: the change undoes a predicted veil and dimming.
    normalised: bool = True  # The decoders' norms, which also hide how bright a veil is.
    cell: Literal[1, 2, 4, 8] = 1  # Work on cells of this side, or on smaller ones if the crop needs that.
    vgg: str | None = None  # A file with torchvision's VGG-19 weights; by default they are downloaded.
    reconstruction: Weight = 1.0
    perceptual: Weight = 1.0
    exclusion: Weight = 0.2
    adversarial: Weight = 0.01
    mask: Weight = 1.0
    decibels: Weight = 0.0


@register
class RagnetMethod(Method):
    name, Settings = "ragnet", RagnetSettings
    tiled = channels_last = uses_all_parameters = True
    reads = ("reflection",)
    presets: ClassVar = {
        "paper": {
            "train": {"steps": 1_000_000, "learning_rate": 1e-4, "weight_decay": 0, "clip_norm": 0},
            "data": {"crop": 224, "short_sides": [224, 448]},
        },
        "small": {
            "train": SHORT_RUN
            | {"steps": 25_000, "batch": 16, "learning_rate": 2e-3, "weight_decay": 0.15, "clip_norm": 10},
            "data": {"transpose": True, "cache_gb": 1.5},
            "ragnet": {"widths": [16, 16, 32, 48, 64], "depths": [1, 1, 2, 2, 2], "cell": 4}
            | {"from_input": True, "unveil": True, "normalised": False}
            | {"perceptual": 0, "reconstruction": 15, "exclusion": 0.05, "mask": 0.1, "decibels": 1},
        },
    }
    discriminator: nn.Module

    @classmethod
    def published(cls, path: Path) -> Published | None:
        return published_ragnet(path) if path.suffix.lower() == ".pth" and path.is_file() else None

    def idle_settings(self, has_validation: bool, has_init: bool) -> dict[str, str]:
        return {} if self.settings.perceptual else {"ragnet.vgg": "the perceptual loss is off"}

    def build(self) -> nn.Module:
        wanted = self.settings
        if wanted.unveil and not wanted.from_input:
            raise FumoError("`unveil` under [ragnet] needs `from_input`. Turn both on, or both off.")
        if (wanted.from_input, wanted.normalised, wanted.cell) == (False, True, 1):
            return Ragnet(RagnetConfig(wanted.widths, wanted.depths))
        cell = fitting_cell(wanted.cell, self.data.crop or 0)
        return SmallRagnet(
            SmallConfig(wanted.widths, wanted.depths, wanted.from_input, wanted.normalised, cell, wanted.unveil)
        )

    def rebuild(self, config: Any) -> nn.Module:
        with init_empty_weights():
            if "from_input" in config:
                return SmallRagnet(msgspec.convert(config, SmallConfig))
            return Ragnet(msgspec.convert(config, RagnetConfig))

    def fine_tune(self, earlier: Method) -> nn.Module:
        is_same = self.agrees_with(earlier, "widths", "depths", "from_input", "unveil", "normalised", "cell")
        return earlier.network if is_same else super().fine_tune(earlier)

    def prepare(self, cache: Path) -> None:
        self.perceptual = Perceptual(self.settings.vgg) if self.settings.perceptual else None
        self.discriminator = discriminator(self.settings.widths[0])

    def discriminator_learns_at(self, step: int) -> bool:
        return step % 2 == 0

    def forward(self, batch: Batch, step: int) -> dict[str, Tensor]:
        weights, known = self.settings, batch["has_reflection"]
        # Arithmetic on three interleaved channels does not vectorise.
        mixed, target = batch["mixed"].contiguous(), batch["target"].contiguous()
        scene, reflection, masks = self.network.separate(mixed)
        scenes = (scene, target)
        # Only the scene's own errors need every pixel.
        mixed, scene, target, layer = (average(one, self.network.cell) for one in (mixed, *scenes, batch["reflection"]))
        reflections = (reflection, layer)
        # One backward pass serves both players: each sees the other only through detached tensors.
        held_still = {name: value.detach() for name, value in self.discriminator.named_parameters()}
        fooled = functional_call(self.discriminator, held_still, torch.cat([mixed, scene], dim=1))
        real, fake = (self.discriminator(torch.cat([mixed, one], dim=1)) for one in (target, scene.detach()))
        losses = {
            "reconstruction": weights.reconstruction * (l1(*scenes) + known * l1(*reflections)),
            "exclusion": weights.exclusion * exclusion(scene, reflection),
            "mask": weights.mask * known * mask_loss(masks, layer),
            "adversarial": weights.adversarial * _binary_cross_entropy(fooled, real=True),
            "discriminator": (_binary_cross_entropy(real, real=True) + _binary_cross_entropy(fake, real=False)) / 2,
        }
        if weights.decibels:
            losses["decibels"] = weights.decibels * decibels(*scenes)
        if self.perceptual:
            perceptual = self.perceptual(*scenes) + known * self.perceptual(*reflections)
            losses["perceptual"] = weights.perceptual * perceptual
        return losses


def _binary_cross_entropy(logits: Tensor, real: bool) -> Tensor:
    return F.softplus((-logits if real else logits).float()).mean((1, 2, 3))
