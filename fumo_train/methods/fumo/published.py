"""The FUMO authors' folder of weights, on our networks, and their way of running them."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from fumo_priors import FumoError
from fumo_priors.interface import BETA_MAX, MapSettings, fit_long_side, resample
from fumo_priors.interface.models import prior_maps

from ...data.augment import Example
from ...settings import PUBLISHED_LONG_SIDE
from ..inputs import Images, model_inputs
from ..published import Published, checked, read_pth, require_keys

_COARSE_LONG_SIDE = 768
_UNUSED = ("controlnet_cond_embedding.", "controlnet_down_blocks.", "controlnet_mid_block.")
_MAPS = {"maps": {"boost_rule": "authors"}}
_BODY, _HEAD = "refine/nafnet_refine_final.pth", "refine/nafnet_refine_head_final.pth"
# Their names within the refiner, by ours.
_NAMES = {"encoder": "encoders", "middle": "middle_blks", "decoder": "decoders", "attention": "sca.1"}
_NAMES |= {"mix_norm": "norm1", "mix_in": "conv1", "depthwise": "conv2", "mix_out": "conv3", "mix_scale": "beta"}
_NAMES |= {"feed_norm": "norm2", "feed_in": "conv4", "feed_out": "conv5", "feed_scale": "gamma"}
_OUR_CHANNELS = [7, 8, 9, 0, 1, 2, 3, 4, 5, 6]  # Theirs has the photo last, and ours first.


def is_published(folder: Path) -> bool:
    return any((folder / part).is_dir() for part in ("base_model", "diffusion"))


def published_coarse(folder: Path) -> Published:
    files = sorted(
        file for part in ("base_model", "diffusion") for file in (folder / part).rglob("*") if file.is_file()
    )
    return Published(files, lambda: _load_coarse(folder), _shrink, _run_coarse, maps=_MAPS)


def published_refine(folder: Path) -> Published:
    files = [*published_coarse(folder).files, folder / _BODY, folder / _HEAD]
    shape = _refiner_shape(read_pth(folder / _BODY), folder / _BODY)
    return Published(files, lambda: _load_both(folder, shape), _shrink, _run_both, shape, _MAPS)


def _shrink(photo: np.ndarray, intensity: np.ndarray | None) -> tuple[np.ndarray, Example]:
    assert intensity is not None
    size = min(photo.shape[:2], fit_long_side(photo.shape[:2], PUBLISHED_LONG_SIDE))
    levels = (intensity * 255 + 1e-3).astype(np.uint8)  # They truncate.
    photo, levels = (resample(image, size, Image.Resampling.LANCZOS) for image in (photo, levels))
    return photo, prior_maps(photo, levels / np.float32(255), MapSettings())


def _run_coarse(network: Any, images: Images) -> Images:
    """At long side 768, and padded to multiples of 8 only."""
    shape, device = (images["mixed"].shape[2], images["mixed"].shape[3]), images["mixed"].device
    height, width = fit_long_side(shape, _COARSE_LONG_SIDE)
    padding = (0, -width % 8, 0, -height % 8)
    inputs = {
        name: F.pad(_resized(images[name], (height, width)), padding, "replicate") for name in ("mixed", "intensity")
    }
    photo = (inputs["mixed"][0] * 255).round().byte().permute(1, 2, 0).contiguous().cpu().numpy()
    residual = prior_maps(photo, np.zeros((1, 1), np.float32), MapSettings())["residual"]
    inputs["residual"] = torch.from_numpy(residual).permute(2, 0, 1)[None].to(device)
    result = network(model_inputs(inputs))["result"][..., :height, :width]
    return {"result": _resized(result, shape).clamp(0, 1)}


def _run_both(network: Any, images: Images) -> Images:
    coarse = _run_coarse(network.coarse, images)["result"]
    height, width = coarse.shape[2:]
    inputs = model_inputs(images) | {"coarse": coarse}
    padded = {name: F.pad(image, (0, -width % 16, 0, -height % 16)) for name, image in inputs.items()}
    return {"result": network.refiner(padded, padded["coarse"])[..., :height, :width], "coarse": coarse}


def _resized(image: Tensor, size: tuple[int, int]) -> Tensor:
    return F.interpolate(image.float(), size, mode="bilinear")


def _load_coarse(folder: Path) -> Any:
    from diffusers import AutoencoderKL, ControlNetModel, DDPMScheduler, UNet2DConditionModel
    from transformers import CLIPTextModel, CLIPTokenizer

    from .bases import assemble, encode_prompt
    from .coarse import CoarseSettings

    settings, base = CoarseSettings(), folder / "base_model"
    prompt = encode_prompt(
        settings.prompt, _part(CLIPTokenizer, base / "tokenizer"), _network(CLIPTextModel, base / "text_encoder")
    )
    unet, vae = _network(UNet2DConditionModel, folder / "diffusion/unet"), _network(AutoencoderKL, base / "vae")
    control = _network(ControlNetModel, folder / "diffusion/controlnet").state_dict()
    control = {key: value for key, value in control.items() if not key.startswith(_UNUSED)}
    try:
        model = assemble(unet, vae, prompt, _part(DDPMScheduler, base / "scheduler"), settings, control)
    except RuntimeError:
        raise FumoError(f"The ControlNet in {folder} does not have the shape of its U-Net's encoder.") from None
    model.config.beta = BETA_MAX
    return model


def _part(kind: Any, folder: Path, **options: Any) -> Any:
    if not folder.is_dir():
        raise FumoError(f"{folder} is missing, so this is not the authors' whole folder.")
    try:
        return kind.from_pretrained(str(folder), **options)
    except Exception as error:  # The libraries and their file readers each have their own errors.
        raise FumoError(f"Cannot load {folder}: {' '.join(str(error).split())[:400]}") from None


def _network(kind: Any, folder: Path) -> Any:
    """The libraries would only warn of a wrong key, and leave its weights random."""
    from .bases import quiet_loading

    with quiet_loading():
        network, found = _part(kind, folder, output_loading_info=True)
    missing = [key for key in found["missing_keys"] if not key.startswith(_UNUSED)]
    require_keys(folder, missing, [key for key in found["unexpected_keys"] if not key.endswith("position_ids")])
    return network.float()


def _refiner_shape(state: dict[str, Any], file: Path) -> dict[str, Any]:
    """The file has no config, but its keys tell."""
    require_keys(file, {"intro.weight"} - state.keys(), ())
    blocks = {match[0] for key in state if (match := re.match(r"(encoders\.\d|decoders\.\d|middle_blks)\.\d+\.", key))}

    def count(prefix: str) -> int:
        return max(1, sum(block.startswith(prefix) for block in blocks))

    encoder, decoder = ([count(f"{part}.{level}.") for level in range(4)] for part in ("encoders", "decoders"))
    shape = {"width": len(state["intro.weight"]), "encoder_blocks": encoder}
    return shape | {"middle_blocks": count("middle_blks"), "decoder_blocks": decoder}


def _load_both(folder: Path, shape: dict[str, Any]) -> Any:
    from .refiner import RefinedModel, RefinerConfig

    coarse = _load_coarse(folder)
    with init_empty_weights():
        network = RefinedModel(RefinerConfig(coarse.config, **shape, mixes_input=True), coarse)
    ours = {key: value.shape for key, value in network.refiner.state_dict().items()}
    keys = {key: ".".join(_NAMES.get(part, part) for part in key.split(".")) for key in ours}
    keys = {our: their for our, their in keys.items() if not our.startswith(("head.", "mix."))}
    shapes = {their: _their_shape(our, tuple(ours[our])) for our, their in keys.items()}
    shapes |= {"ending.weight": (10, shape["width"], 3, 3), "ending.bias": (10,)}
    theirs = checked(folder / _BODY, read_pth(folder / _BODY), shapes)
    head = checked(folder / _HEAD, read_pth(folder / _HEAD), {"weight": (3, 10, 1, 1), "bias": (3,)})

    state = {our: theirs[their].reshape(ours[our]) for our, their in keys.items()}
    state["intro.weight"] = state["intro.weight"][:, _OUR_CHANNELS]
    # Their head sees their last convolution plus the input. It is linear, so it can be applied to each.
    mix = head["weight"][..., 0, 0]
    state["head.weight"] = torch.einsum("oc,cihw->oihw", mix, theirs["ending.weight"])
    state["head.bias"] = mix @ theirs["ending.bias"] + head["bias"]
    state["mix.weight"] = head["weight"][:, _OUR_CHANNELS]
    network.refiner.load_state_dict(state, assign=True)
    return network


def _their_shape(key: str, ours: tuple[int, ...]) -> tuple[int, ...]:
    return (1, *ours, 1, 1) if key.endswith("_scale") else (*ours, 1, 1) if len(ours) == 2 else ours
