"""RAGNet's five losses, and its discriminator's."""

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

from fumo_priors.store.reader import Store

from ..data import Batch, Crops
from ..losses import Perceptual, decibels, exclusion, l1, mask_loss
from ..models import RemovalModel
from ..models.cells import average
from ..models.ragnet import discriminator
from ..settings import TrainSettings
from .removal import RemovalObjective


class RagnetObjective(RemovalObjective):
    def __init__(self, model: RemovalModel, crops: Crops, held_out: Store | None, settings: TrainSettings) -> None:
        super().__init__(model, crops, held_out, settings)
        self.perceptual = Perceptual(settings.ragnet.vgg) if settings.ragnet.perceptual else None
        self.discriminator = discriminator(settings.ragnet.widths[0])

    def helpers(self) -> nn.Module:
        return self.discriminator

    def helpers_learn_at(self, step: int) -> bool:
        return step % 2 == 0

    def forward(self, batch: Batch, step: int) -> dict[str, Tensor]:
        weights, known = self.settings.ragnet, batch["has_reflection"]
        # Arithmetic on three interleaved channels does not vectorise.
        mixed, target = batch["mixed"].contiguous(), batch["target"].contiguous()
        scene, reflection, masks = self.model.separate(mixed)
        scenes = (scene, target)
        # Only the scene's own errors need every pixel.
        mixed, scene, target, layer = (
            average(image, self.model.config.cell) for image in (mixed, *scenes, batch["reflection"])
        )
        reflections = (reflection, layer)
        # One backward pass serves both players: each sees the other only through detached tensors.
        held_still = {name: value.detach() for name, value in self.discriminator.named_parameters()}
        fooled = functional_call(self.discriminator, held_still, torch.cat([mixed, scene], dim=1))
        real, fake = (self.discriminator(torch.cat([mixed, one], dim=1)) for one in (target, scene.detach()))
        losses = {
            "reconstruction": weights.reconstruction * (l1(*scenes) + known * l1(*reflections)),
            "exclusion": weights.exclusion * exclusion(scene, reflection),
            "mask": weights.mask * known * mask_loss(masks, layer),
            "adversarial": weights.adversarial * _surprise(fooled),
            "discriminator": (_surprise(real) + _surprise(-fake)) / 2,
        }
        if weights.decibels:
            losses["decibels"] = weights.decibels * decibels(*scenes)
        if self.perceptual:
            losses["perceptual"] = weights.perceptual * (
                self.perceptual(*scenes) + known * self.perceptual(*reflections)
            )
        return losses


def _surprise(logits: Tensor) -> Tensor:
    """(B,) cross-entropy of the verdict "real"."""
    return F.softplus(-logits.float()).mean((1, 2, 3))
