"""Pixel, perceptual and edge losses on the refined image."""

from torch import Tensor

from fumo_priors.store.reader import Store

from ..data import Batch, Crops
from ..losses import Lpips, decibels, l1, sobel
from ..models import RemovalModel, model_inputs
from ..settings import TrainSettings
from .removal import RemovalObjective


class RefineObjective(RemovalObjective):
    def __init__(self, model: RemovalModel, crops: Crops, held_out: Store | None, settings: TrainSettings) -> None:
        super().__init__(model, crops, held_out, settings)
        self.lpips = Lpips() if settings.refine.lpips else None

    def forward(self, batch: Batch, step: int) -> dict[str, Tensor]:
        weights, pair = self.settings.refine, (self.model(model_inputs(batch))["result"], batch["target"])
        losses = {"l1": weights.l1 * l1(*pair), "sobel": weights.sobel * sobel(*pair)}
        if weights.decibels:
            losses["decibels"] = weights.decibels * decibels(*pair)
        return losses | {"lpips": weights.lpips * self.lpips(*pair)} if self.lpips else losses
