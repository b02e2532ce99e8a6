"""The coarse model before training: on Stable Diffusion's weights, or small and on none."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import torch
from accelerate import init_empty_weights
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from diffusers.utils import logging as diffusers_logging
from huggingface_hub import hf_hub_download
from transformers import CLIPTextModel, CLIPTokenizer
from transformers.utils import logging as transformers_logging

from fumo_priors import FumoError
from fumo_priors.interface import expanded

from .autoencoders import FixedAutoencoder
from .coarse import FIXED_AUTOENCODER, CoarseSettings
from .denoiser import CoarseConfig, CoarseModel

_SMALL_PROMPT = (1, 8)


def new_coarse_model(settings: CoarseSettings) -> CoarseModel:
    if settings.base == FIXED_AUTOENCODER:
        return assemble(*_small_parts(settings), settings)
    try:
        folder = expanded(settings.base)
        # Any other name stays as it is: on Windows, a `Path` would turn a hub id's slash round.
        base, commit = (str(folder), None) if folder.is_dir() else (settings.base, _commit(settings))
        parts = _stable_diffusion_parts(base, commit, settings.prompt)
    except (OSError, ValueError, httpx.HTTPError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise FumoError(
            f"Cannot load the base model {settings.base}: {reason}\nGive a local copy of Stable Diffusion 2.1 in "
            "diffusers' layout with --base FOLDER, or use --preset small, which needs none."
        ) from None
    model = assemble(*parts, settings)
    model.config.base_commit = commit
    return model


def assemble(
    unet: Any, vae: Any, prompt: torch.Tensor, scheduler: Any, settings: CoarseSettings, control: Any = None
) -> CoarseModel:
    """Without the state `control`, the ControlNet is a copy of the U-Net's encoder. `prompt` is (1, tokens, width)."""
    alphas = scheduler.alphas_cumprod
    shape = (prompt.shape[1], prompt.shape[2])
    config = CoarseConfig(_config(unet), vae and _config(vae), shape, len(alphas), settings.gate, settings.beta_max)
    with init_empty_weights():
        model = CoarseModel(config)
    ours = unet.state_dict()
    state = {"prompt": prompt, "alphas_cumprod": alphas} | {f"unet.{name}": value for name, value in ours.items()}
    control = control or {name: ours[name].clone() for name in model.control.state_dict()}
    state |= {f"control.{name}": value for name, value in control.items()}
    state |= {f"autoencoder.vae.{name}": value for name, value in (vae.state_dict() if vae else {}).items()}
    model.load_state_dict(state, assign=True)
    return model


@torch.no_grad()
def encode_prompt(prompt: str, tokenizer: Any, text_encoder: Any) -> torch.Tensor:
    if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):  # It loads without one, and reads no word.
        raise FumoError(f"The tokenizer in {tokenizer.name_or_path} lacks its vocabulary. Download it again.")
    length = text_encoder.config.max_position_embeddings
    tokens = tokenizer(prompt, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
    return text_encoder(tokens.input_ids)[0]


@contextmanager
def quiet_loading() -> Iterator[None]:
    """For a caller that checks the keys itself."""
    levels = {library: library.get_verbosity() for library in (diffusers_logging, transformers_logging)}
    transformers_logging.disable_progress_bar()
    for library in levels:
        library.set_verbosity_error()
    try:
        yield
    finally:
        for library, level in levels.items():
            library.set_verbosity(level)


def _config(network: Any) -> dict[str, Any]:
    return {name: value for name, value in network.config.items() if not name.startswith("_")}


def _commit(settings: CoarseSettings) -> str:
    return Path(hf_hub_download(settings.base, "unet/config.json", revision=settings.revision)).parents[1].name


def _stable_diffusion_parts(base: str, commit: str | None, prompt: str) -> tuple[Any, Any, torch.Tensor, Any]:
    def load(kind: Any, part: str) -> Any:
        return kind.from_pretrained(base, subfolder=part, revision=commit)

    scheduler = load(DDPMScheduler, "scheduler")
    # Offline, `AutoTokenizer` would ask for a tokenizer/config.json, which Stable Diffusion lacks.
    tokenizer, text_encoder = load(CLIPTokenizer, "tokenizer"), load(CLIPTextModel, "text_encoder").float()
    unet, vae = load(UNet2DConditionModel, "unet"), load(AutoencoderKL, "vae")
    if unet.config.addition_embed_type or unet.config.in_channels != vae.config.latent_channels:
        raise FumoError(f"{base} is not a Stable Diffusion 1 or 2 text-to-image model.")
    return unet, vae, encode_prompt(prompt, tokenizer, text_encoder), scheduler


def _small_parts(settings: CoarseSettings) -> tuple[Any, None, torch.Tensor, Any]:
    levels = len(settings.widths)
    unet = UNet2DConditionModel(
        in_channels=FixedAutoencoder.channels,
        out_channels=FixedAutoencoder.channels,
        block_out_channels=settings.widths,
        down_block_types=("DownBlock2D",) * levels,
        up_block_types=("UpBlock2D",) * levels,
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=_SMALL_PROMPT[1],
    )
    # The last layer stays frozen, and a random one leaves a checkerboard. SiLU(x) − SiLU(−x) is x, so let each
    # output be the difference of two channels.
    outputs = torch.arange(FixedAutoencoder.channels)
    weight = unet.conv_out.weight.data.zero_()
    weight[outputs, 2 * outputs % settings.widths[0], 1, 1] = 1
    weight[outputs, (2 * outputs + 1) % settings.widths[0], 1, 1] = -1
    unet.conv_out.bias.data.zero_()
    scheduler = DDPMScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear")
    return unet, None, torch.zeros(1, *_SMALL_PROMPT), scheduler
