"""`train fine-decoder`: the variant in the FUMO paper's table 2, in which a tuned decoder stands in for the refiner."""

import copy
from contextlib import ExitStack
from typing import Any, ClassVar

import torch
from msgspec import Struct
from torch import Tensor, nn
from torch.nn import functional as F

from fumo_priors import FumoError
from fumo_priors.interface import Table

from ..settings import Weight
from .base import Method, with_weights_of
from .fumo.coarse import rebuild_coarse
from .fumo.refine import Refine
from .inputs import Images
from .registry import register


class FineDecoderConfig(Struct):
    coarse: Any


class FineDecoder(nn.Module):
    """The frozen coarse stage, and a copy of its VAE's decoder that also sees the encoder's view of the photo."""

    def __init__(self, coarse: Any) -> None:
        super().__init__()
        if not coarse.config.vae:
            raise FumoError(
                "`train fine-decoder` tunes a VAE, and this coarse run has none. Use one with a base model."
            )
        self.config, self.multiple = FineDecoderConfig(coarse.config), coarse.multiple
        self.coarse = coarse.requires_grad_(False)
        self.decoder = copy.deepcopy(coarse.autoencoder.vae.decoder).requires_grad_(True)
        widths = coarse.config.vae["block_out_channels"][::-1]
        self.skips = nn.ModuleList(
            nn.Conv2d(width, block.resnets[0].in_channels, 1)
            for width, block in zip(widths, self.decoder.up_blocks, strict=True)
        )
        for parameter in self.skips.parameters():  # So that it starts as the coarse result.
            nn.init.zeros_(parameter)

    def forward(self, inputs: Images) -> Images:
        coarse, decoder, vae, features = self.coarse, self.decoder, self.coarse.autoencoder.vae, list[Tensor]()
        with torch.no_grad(), ExitStack() as hooks:
            for block in vae.encoder.down_blocks:
                hooks.enter_context(block.register_forward_hook(lambda _, __, output: features.append(output)))
            latent = coarse.denoise(coarse.autoencoder.encode_mixed(inputs["mixed"]), inputs, coarse.config.beta)
            outputs = {} if self.training else {"coarse": coarse.autoencoder.decode(latent, inputs["mixed"])}
            state = vae.post_quant_conv(latent / vae.config.scaling_factor)
        state = self._run(decoder.mid_block, decoder.conv_in(state))
        for block, skip in zip(decoder.up_blocks, self.skips, strict=True):
            state = self._run(block, state + F.interpolate(skip(features.pop()), state.shape[2:], mode="bilinear"))
        result = decoder.conv_out(decoder.conv_act(decoder.conv_norm_out(state))).float() / 2 + 0.5
        return {"result": result} | outputs

    def enable_gradient_checkpointing(self) -> None:
        self.decoder.gradient_checkpointing = True

    def _run(self, block: nn.Module, state: Tensor) -> Tensor:
        if self.decoder.gradient_checkpointing and torch.is_grad_enabled():
            return torch.utils.checkpoint.checkpoint(block, state, use_reentrant=False)
        return block(state)


class FineDecoderSettings(Table, frozen=True):
    """The paper does not state this variant's losses, so they are the refiner's."""

    l1: Weight = 0.5
    lpips: Weight = 0.25
    sobel: Weight = 0.25
    decibels: Weight = 0.0


@register
class FineDecoderMethod(Refine):
    name, Settings = "fine-decoder", FineDecoderSettings
    presets: ClassVar = {
        "paper": Refine.presets["paper"],
        "small": {"train": Refine.presets["small"]["train"] | {"learning_rate": 1e-4}, name: {"lpips": 0}},
    }

    @classmethod
    def published(cls, path: object) -> None:
        """Its authors have published none."""

    def build(self) -> nn.Module:
        return FineDecoder(self.network)

    def rebuild(self, config: Any) -> nn.Module:
        return FineDecoder(rebuild_coarse(config["coarse"]))

    def fine_tune(self, earlier: Method) -> nn.Module:
        network = FineDecoder(getattr(self, "network", earlier.network.coarse))
        for part in ("decoder", "skips"):
            with_weights_of(getattr(earlier.network, part), getattr(network, part))
        return network
