"""FUMO's second stage: a SimpleGate U-Net that corrects the coarse result."""

import torch
from msgspec import Struct
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ..inputs import Images
from .denoiser import CoarseConfig, CoarseModel
from .refine import RefineSettings


class RefinerConfig(Struct):
    coarse: CoarseConfig
    width: int
    encoder_blocks: tuple[int, ...]
    middle_blocks: int
    decoder_blocks: tuple[int, ...]
    mixes_input: bool = False  # As the authors' does: it corrects a mix of all its inputs, not the coarse result.


class Block(nn.Module):
    """Works on (B, H, W, C), where LayerNorm is native."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix_norm, self.feed_norm = nn.LayerNorm(width, eps=1e-6), nn.LayerNorm(width, eps=1e-6)
        self.mix_in, self.feed_in = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width)
        self.mix_out, self.feed_out = nn.Linear(width, width), nn.Linear(width, width)
        self.mix_scale, self.feed_scale = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(width))
        self.depthwise = nn.Conv2d(2 * width, 2 * width, 3, padding=1, groups=2 * width)
        self.attention = nn.Linear(width, width)
        self.checkpointed = False

    def forward(self, state: Tensor) -> Tensor:
        if self.checkpointed and torch.is_grad_enabled():
            return checkpoint(self._forward, state, use_reentrant=False)
        return self._forward(state)

    def _forward(self, state: Tensor) -> Tensor:
        mixed = _simple_gate(_convolve(self.depthwise, _pointwise(self.mix_in, self.mix_norm(state))))
        mixed = mixed * self.attention(mixed.mean((1, 2), keepdim=True))
        state = state + _pointwise(self.mix_out, mixed, self.mix_scale)
        fed = _simple_gate(_pointwise(self.feed_in, self.feed_norm(state)))
        return state + _pointwise(self.feed_out, fed, self.feed_scale)


class Refiner(nn.Module):
    def __init__(self, config: RefinerConfig) -> None:
        super().__init__()
        width, encoder, middle, decoder = (
            config.width,
            config.encoder_blocks,
            config.middle_blocks,
            config.decoder_blocks,
        )
        widths = [width * 2**level for level in range(len(encoder))]
        self.intro = nn.Conv2d(10, width, 3, padding=1)
        self.encoder = nn.ModuleList(map(_blocks, widths, encoder))
        self.downs = nn.ModuleList(nn.Conv2d(wide, 2 * wide, 2, stride=2) for wide in widths)
        self.middle = _blocks(2 * widths[-1], middle)
        self.ups = nn.ModuleList(
            nn.Sequential(nn.Conv2d(2 * wide, 4 * wide, 1, bias=False), nn.PixelShuffle(2)) for wide in widths[::-1]
        )
        self.decoder = nn.ModuleList(map(_blocks, widths[::-1], decoder))
        self.head = nn.Conv2d(width, 3, 3, padding=1)
        self.mix = nn.Conv2d(10, 3, 1, bias=False) if config.mixes_input else None
        for parameter in self.head.parameters():  # So that it starts as the coarse result.
            nn.init.zeros_(parameter)

    def forward(self, inputs: Images, coarse: Tensor) -> Tensor:
        """(B, 3, H, W), unclamped."""
        stacked = torch.cat([inputs["mixed"], coarse, inputs["scaled_residual"], inputs["intensity"]], dim=1)
        state, skips = self.intro(stacked.contiguous(memory_format=torch.channels_last)).permute(0, 2, 3, 1), []
        for blocks, down in zip(self.encoder, self.downs, strict=True):
            skips.append(blocks(state))
            state = _convolve(down, skips[-1])
        state = self.middle(state)
        for up, blocks in zip(self.ups, self.decoder, strict=True):
            state = blocks(skips.pop() + _convolve(up, state))
        if self.mix:
            with torch.autocast(stacked.device.type, enabled=False):  # bfloat16 would cost the photo its last bits.
                coarse = self.mix(stacked.float())
        return coarse + self.head(state.permute(0, 3, 1, 2))


class RefinedModel(nn.Module):
    """Both stages, of which only the second trains."""

    def __init__(self, config: RefinerConfig, coarse: CoarseModel | None = None) -> None:
        super().__init__()
        self.config = config
        self.coarse = (coarse or CoarseModel(config.coarse)).requires_grad_(False)
        self.refiner = Refiner(config)
        self.multiple = max(self.coarse.multiple, 2 ** len(config.encoder_blocks))

    def forward(self, inputs: Images) -> Images:
        with torch.no_grad():
            coarse = self.coarse(inputs)["result"].clamp(0, 1)
        return {"result": self.refiner(inputs, coarse), "coarse": coarse}

    def enable_gradient_checkpointing(self) -> None:
        for module in self.refiner.modules():
            if isinstance(module, Block):
                module.checkpointed = True


def new_refined_model(coarse: CoarseModel, settings: RefineSettings) -> RefinedModel:
    blocks = (settings.encoder_blocks, settings.middle_blocks, settings.decoder_blocks)
    return RefinedModel(RefinerConfig(coarse.config, settings.width, *blocks), coarse)


def _blocks(width: int, count: int) -> nn.Sequential:
    return nn.Sequential(*(Block(width) for _ in range(count)))


def _convolve(layer: nn.Module, state: Tensor) -> Tensor:
    return layer(state.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def _simple_gate(state: Tensor) -> Tensor:
    first, second = state.chunk(2, dim=-1)
    return first * second


def _pointwise(layer: nn.Linear, state: Tensor, scale: Tensor | None = None) -> Tensor:
    """`scale * layer(state)`, as a 1×1 convolution, which CPUs run faster than the matrix product."""
    weight: Tensor = layer.weight
    bias: Tensor = layer.bias
    if scale is not None:  # Scaling the weights saves a pass over the image, forwards and backwards.
        weight, bias = scale[:, None] * weight, scale * bias
    return F.conv2d(state.permute(0, 3, 1, 2), weight[:, :, None, None], bias).permute(0, 2, 3, 1)
