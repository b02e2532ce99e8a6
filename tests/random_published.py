"""Random weights in the layouts that the authors have published."""

import json
import math
import shutil
import zlib
from pathlib import Path

import numpy as np
import torch
from diffusers import ControlNetModel
from random_diffusion import networks, text_encoder

PUBLISHED = Path(__file__).with_name("published")


def save_ragnet(file):
    """The very weights behind the expected pictures."""

    def draw(name, shape):
        values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, dtype=np.float32)
        scale = math.sqrt(2 / math.prod(shape[1:])) if len(shape) == 4 else 0.1
        return torch.from_numpy(values * np.float32(scale) + (len(shape) != 4 and name.endswith("weight")))

    groups = json.loads((PUBLISHED / "ragnet/shapes.json").read_text())
    torch.save({g: {key: draw(f"{g}.{key}", shape) for key, shape in some.items()} for g, some in groups.items()}, file)
    return file


def save_full_size_fumo(folder):
    """The tiny folder's layout, with the real networks' sizes."""
    tiny = PUBLISHED / "fumo/weights"
    for part in ("base_model/tokenizer", "base_model/scheduler", "refine"):
        shutil.copytree(tiny / part, folder / part)
    unet, vae = networks(full_size=True)
    parts = {"diffusion/unet": unet, "base_model/vae": vae, "diffusion/controlnet": ControlNetModel.from_unet(unet)}
    for part, network in (parts | {"base_model/text_encoder": text_encoder(full_size=True)}).items():
        network.save_pretrained(folder / part)

    state = torch.load(body := folder / "refine/nafnet_refine_final.pth")
    last = {key: value for key, value in state.items() if key.startswith("encoders.3.0.")}
    state |= {key.replace(".3.0.", f".3.{block}."): value for key, value in last.items() for block in range(28)}
    # The tiny one is 4 wide and the real one 64. Kernels, and the 10 input channels, stay as they are.
    shapes = {
        key: [side if side in (1, 2, 3, 10) else 16 * side for side in value.shape] for key, value in state.items()
    }
    torch.save({key: 0.02 * torch.randn(shape) for key, shape in shapes.items()}, body)
    return folder
