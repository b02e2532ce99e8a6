"""FUMO's coarse stage: a one-step U-Net, steered by a ControlNet whose residuals the priors gate."""

from typing import Any

import torch
from diffusers import AutoencoderKL, ControlNetModel, UNet2DConditionModel
from msgspec import Struct
from torch import Tensor, nn
from torch.nn import functional as F

from fumo_priors.interface import gate

from ..inputs import Images
from .attention import UpcastingAttention
from .autoencoders import FixedAutoencoder, StableAutoencoder
from .coarse import GateMode


class CoarseConfig(Struct):
    unet: dict[str, Any]
    vae: dict[str, Any] | None  # None for the fixed autoencoder.
    prompt_shape: tuple[int, int]
    timesteps: int
    gate: GateMode
    beta_max: float
    beta: float = 0.0  # Where the schedule stood when the weights were saved.
    base_commit: str | None = None  # Of a base from the hub.


class CoarseModel(nn.Module):
    prompt: Tensor  # (1, tokens, width): the encoded prompt.
    alphas_cumprod: Tensor  # (timesteps,)

    def __init__(self, config: CoarseConfig) -> None:
        super().__init__()
        self.config = config
        self.autoencoder = (
            StableAutoencoder(AutoencoderKL.from_config(config.vae)) if config.vae else FixedAutoencoder()
        )
        self.unet = UNet2DConditionModel.from_config(config.unet)
        self.control = ControlNetModel.from_unet(self.unet, load_weights_from_unet=False)
        # Its input is a latent, and its blocks' outputs are the residuals as they are.
        del self.control.controlnet_cond_embedding, self.control.controlnet_down_blocks
        del self.control.controlnet_mid_block
        for network in (self.unet, self.control):
            network.set_attn_processor(UpcastingAttention())
        self.register_buffer("prompt", torch.zeros(1, *config.prompt_shape))
        self.register_buffer("alphas_cumprod", torch.zeros(config.timesteps))
        self.multiple = self.autoencoder.factor * 2 ** (len(self.unet.down_blocks) - 1)
        self.requires_grad_(False)
        for trained in (self.control, self.unet.up_blocks):
            trained.requires_grad_(True)
        self._frozen_cache: tuple[Any, tuple[list[Tensor], Tensor]] | None = None

    def forward(self, inputs: Images) -> Images:
        mixed = inputs["mixed"]
        latent = self.denoise(self.autoencoder.encode_mixed(mixed), inputs, self.config.beta)
        return {"result": self.autoencoder.decode(latent, mixed)}

    def denoise(
        self,
        condition: Tensor,
        inputs: Images,
        beta: float | Tensor,
        noisy: Tensor | None = None,
        t: Tensor | None = None,
    ) -> Tensor:
        """The target's latent at step `t` (B,), from the mixed image's. Inference leaves out `noisy` and `t`."""
        if noisy is None or t is None:
            t = condition.new_zeros(len(condition), dtype=torch.long)
            skips, time = self._frozen_at_rest(condition, t)
        else:
            skips, time = self._encode(self.unet, noisy, t)
        residuals, _ = self._encode(self.control, condition, t)
        sizes = dict.fromkeys(residual.shape[2:] for residual in residuals)
        gates = {size: self._gate(inputs, size, beta) for size in sizes}
        *skips, state = (
            skip + residual * gates[residual.shape[2:]].to(residual.dtype)
            for skip, residual in zip(skips, residuals, strict=True)
        )
        for block in self.unet.up_blocks:
            count = len(block.resnets)
            skips, ours = skips[:-count], tuple(skips[-count:])
            # A side that was odd on the way down does not simply double on the way up.
            is_odd = skips and any(side % 2 for side in skips[-1].shape[2:])
            size = skips[-1].shape[2:] if is_odd else None
            state = block(state, ours, temb=time, upsample_size=size, **self._attention_to(block, state))
        return self.unet.conv_out(self.unet.conv_act(self.unet.conv_norm_out(state))).float()

    def enable_gradient_checkpointing(self) -> None:
        self.unet.enable_gradient_checkpointing()
        self.control.enable_gradient_checkpointing()

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        if (alphas := state.pop(f"{prefix}signal_levels", None)) is not None:  # Its name in the first runs.
            state.setdefault(f"{prefix}alphas_cumprod", alphas)
        super()._load_from_state_dict(state, prefix, *rest)

    def _gate(self, inputs: Images, size: torch.Size, beta: float | Tensor) -> Tensor:
        mode = self.config.gate
        intensity, detail = (
            F.adaptive_avg_pool2d(inputs[name], (size[0], size[1]))
            if mode in ("both", name)
            else inputs[name].new_ones(())
            for name in ("intensity", "high_frequency")
        )
        return gate(intensity, detail, 0 if mode == "none" else beta, self.config.beta_max)

    def _encode(self, network: Any, latent: Tensor, t: Tensor) -> tuple[list[Tensor], Tensor]:
        """The outputs of the down blocks and the middle block, and the embedding of `t`."""
        time = network.time_embedding(network.time_proj(t))
        outputs = [state := network.conv_in(latent)]
        for block in network.down_blocks:
            state, block_outputs = block(state, temb=time, **self._attention_to(block, state))
            outputs += block_outputs
        return [*outputs, network.mid_block(state, time, **self._attention_to(network.mid_block, state))], time

    def _frozen_at_rest(self, like: Tensor, t: Tensor) -> tuple[list[Tensor], Tensor]:
        """The frozen half's answer to a zero latent at t = 0, which depends on nothing but the size."""
        if torch.compiler.is_compiling():  # Filling the cache would compile the step a second time.
            return self._encode(self.unet, torch.zeros_like(like), t)
        key = (like.shape, like.device, torch.is_autocast_enabled(like.device.type))
        if not self._frozen_cache or self._frozen_cache[0] != key:
            self._frozen_cache = key, self._encode(self.unet, torch.zeros_like(like), t)
        return self._frozen_cache[1]

    def _attention_to(self, block: nn.Module, state: Tensor) -> dict[str, Tensor]:
        if not getattr(block, "has_cross_attention", False):
            return {}
        return {"encoder_hidden_states": self.prompt.expand(len(state), -1, -1)}
