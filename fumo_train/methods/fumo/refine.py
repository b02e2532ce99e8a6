"""`train refine`: pixel, perceptual and edge losses on the corrected coarse result."""

from pathlib import Path
from typing import Annotated, Any, ClassVar

import msgspec
from accelerate import init_empty_weights
from msgspec import Meta
from torch import Tensor, nn

from fumo_priors.interface import Table, Tables

from ...data.loader import Batch
from ...settings import LEVELS, SHORT_RUN, Depth, Weight
from ..base import Memory, Method, with_weights_of
from ..inputs import Images
from ..losses import Lpips, decibels, l1, sobel
from ..published import Published
from ..registry import register
from .coarse import PAPER_STEP
from .published import is_published, published_refine


class RefineSettings(Table, frozen=True):
    width: Annotated[int, Meta(ge=1, le=512)] = 64
    encoder_blocks: Annotated[tuple[Depth, ...], LEVELS] = (1, 1, 1, 28)
    middle_blocks: Depth = 1
    decoder_blocks: Annotated[tuple[Depth, ...], LEVELS] = (1, 1, 1, 1)
    l1: Weight = 0.5
    lpips: Weight = 0.25
    sobel: Weight = 0.25
    decibels: Weight = 0.0

    def __post_init__(self) -> None:
        if len(self.encoder_blocks) != len(self.decoder_blocks):
            raise ValueError("encoder_blocks and decoder_blocks must be equally long")


_PAPER = {"steps": 10_000, "learning_rate": 1e-4, "weight_decay": 1e-4, "clip_norm": 0, "validate_every": 1000}
_SMALL = {"width": 16, "encoder_blocks": [1, 1, 2], "decoder_blocks": [1, 1, 1], "lpips": 0, "decibels": 0.1}


@register
class Refine(Method):
    name, first_stage = "refine", "coarse"
    Settings: ClassVar[type[Table]] = RefineSettings
    tiled = channels_last = uses_all_parameters = True
    memory = Memory(6.6, 7.1)
    reads = ("intensity", "residual")
    presets: ClassVar[dict[str, Tables]] = {
        "paper": {"train": PAPER_STEP | _PAPER, "data": {"crop": 768}},
        "small": {
            "train": SHORT_RUN | {"steps": 9000, "batch": 4, "learning_rate": 2e-3, "weight_decay": 1e-4},
            "refine": _SMALL,
        },
    }

    @classmethod
    def published(cls, path: Path) -> Published | None:
        return published_refine(path) if is_published(path) else None

    def take_first_stage(self, network: nn.Module) -> None:
        self.network = network

    def build(self) -> nn.Module:
        from .refiner import new_refined_model

        return new_refined_model(self.network, self.settings)

    def rebuild(self, config: Any) -> nn.Module:
        from .refiner import RefinedModel, RefinerConfig

        with init_empty_weights():
            return RefinedModel(msgspec.convert(config, RefinerConfig))

    def fine_tune(self, earlier: Method) -> nn.Module:
        """On the first stage of --coarse if that is given, and otherwise on its own."""
        from .refiner import RefinedModel, new_refined_model

        coarse = getattr(self, "network", earlier.network.coarse)
        if self.agrees_with(earlier, "width", "encoder_blocks", "middle_blocks", "decoder_blocks"):
            network = RefinedModel(msgspec.structs.replace(earlier.network.config, coarse=coarse.config), coarse)
        else:
            network = new_refined_model(coarse, self.settings)
        with_weights_of(earlier.network.refiner, network.refiner)
        return network

    def prepare(self, cache: Path) -> None:
        self.lpips = Lpips() if self.settings.lpips else None

    def losses(self, outputs: Images, batch: Batch) -> dict[str, Tensor]:
        weights, pair = self.settings, (outputs["result"], batch["target"])
        losses = {"l1": weights.l1 * l1(*pair), "sobel": weights.sobel * sobel(*pair)}
        if weights.decibels:
            losses["decibels"] = weights.decibels * decibels(*pair)
        return losses | {"lpips": weights.lpips * self.lpips(*pair)} if self.lpips else losses
