"""Our variant of RAGNet, which two CPU cores can train. It is not the paper's network."""

import torch
from torch import Tensor, nn

from ..cells import SUMMARY_CHANNELS, spread, summarise
from .network import Decoder, Ragnet, RagnetConfig, decoder_blocks, keep_signal


class SmallConfig(RagnetConfig):
    from_input: bool
    normalised: bool = True
    cell: int = 1
    unveil: bool = False


class SmallRagnet(Ragnet):
    """Its scene decoder starts from the mixed image's deepest features less the reflection's."""

    config: SmallConfig

    def __init__(self, config: SmallConfig) -> None:
        super().__init__(config, SUMMARY_CHANNELS if config.cell > 1 else 3)
        self.cell, self.multiple = config.cell, config.cell * self.multiple
        if config.from_input:
            for parameter in self.scene_decoder.head.parameters():
                nn.init.zeros_(parameter)

    def new_decoder(self, guided: bool) -> Decoder:
        blocks = decoder_blocks(self.config, guided, self.config.normalised)
        if not self.config.normalised:
            keep_signal(blocks)
        return Decoder(blocks, self.config.widths[0], 6 if guided and self.config.unveil else 3)

    def separate(self, mixed: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        reflection, ours, theirs = self.encode(summarise(mixed, self.cell) if self.cell > 1 else mixed)
        raw, masks = self.scene_decoder(ours[-1] - theirs[-1], ours, theirs)
        if self.config.unveil:
            return unveiled(mixed, raw, self.cell), reflection, masks
        scene = spread(raw, self.cell)
        return (scene + mixed.logit(eps=1e-3) if self.config.from_input else scene).sigmoid(), reflection, masks

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        outputs = super().forward(inputs)
        return {name: one if name == "result" else spread(one, self.cell) for name, one in outputs.items()}


def unveiled(mixed: Tensor, losses: Tensor, cell: int) -> Tensor:
    """The unclamped T of M = 1 − (1 − γT)(1 − R), from each cell's −log(1 − R) and −log γ as (B, 6, h, w).

    Unlike a change to the photo's values, these are smooth across the scene's own edges.
    """
    veil, dimming = losses.chunk(2, dim=1)
    gain = (veil + dimming).exp()
    return torch.addcmul(spread(dimming.exp() - gain, cell), spread(gain, cell), mixed)


def fitting_cell(cell: int, crop: int) -> int:
    """The largest, up to `cell`, of which the crop holds two or more at the coarsest of five levels."""
    while cell > 1 and (crop % (16 * cell) or crop < 32 * cell):
        cell //= 2
    return cell
