"""Random-weight Stable Diffusion: tiny in the real folder layout, or at version 2.1's full size."""

import string

import torch
from diffusers import AutoencoderKL, DDIMScheduler, DDPMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from torchvision.models import AlexNet, AlexNet_Weights, vgg
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from fumo_train.methods.fumo.bases import assemble
from fumo_train.methods.fumo.coarse import CoarseSettings

SCHEDULE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


def networks(full_size):
    """The U-Net and the VAE."""
    torch.manual_seed(0)
    text_width = 1024 if full_size else 16
    groups = 32 if full_size else 4
    unet = UNet2DConditionModel(
        block_out_channels=(320, 640, 1280, 1280) if full_size else (8, 16, 16, 16),
        attention_head_dim=(5, 10, 20, 20) if full_size else 2,
        layers_per_block=2 if full_size else 1,
        cross_attention_dim=text_width,
        use_linear_projection=True,
        norm_num_groups=groups,
        sample_size=96,
        upcast_attention=True,
    )
    widths = (128, 256, 512, 512) if full_size else (8, 8)
    vae = AutoencoderKL(
        block_out_channels=widths,
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
        layers_per_block=2 if full_size else 1,
        norm_num_groups=groups,
    )
    return unet, vae


def text_encoder(full_size):
    width, layers, heads = (1024, 23, 16) if full_size else (16, 1, 2)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    return CLIPTextModel(
        CLIPTextConfig(vocab_size=64, num_attention_heads=heads, bos_token_id=0, eos_token_id=1, **sizes)
    )


def save_tiny_pipeline(folder):
    words = [
        "<|startoftext|>",
        "<|endoftext|>",
        *(letter + end for end in ("", "</w>") for letter in string.ascii_lowercase),
    ]
    unet, vae = networks(full_size=False)
    StableDiffusionPipeline(
        vae=vae,
        text_encoder=text_encoder(full_size=False),
        tokenizer=CLIPTokenizer(vocab={word: number for number, word in enumerate(words)}, merges=[]),
        unet=unet,
        scheduler=DDIMScheduler(**SCHEDULE, prediction_type="v_prediction", steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)


def coarse_model(full_size=True):
    """fumo's coarse model on Stable Diffusion 2.1's architecture."""
    prompt = torch.randn(1, 77, 1024 if full_size else 16)
    return assemble(*networks(full_size), prompt, DDPMScheduler(**SCHEDULE), CoarseSettings())


def save_random_alexnet(torch_home):
    """Where torchvision looks for AlexNet. Only the features count, so the classifier's weights take no space."""

    state = {
        name: value if name.startswith("features") else torch.zeros(()).expand(value.shape)
        for name, value in AlexNet().state_dict().items()
    }
    file = torch_home / "hub/checkpoints" / AlexNet_Weights.IMAGENET1K_V1.url.rpartition("/")[2]
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, file)


def save_random_vgg(file):
    """In the format from before torch 1.6, which weights of that age have."""
    state = {f"features.{name}": value for name, value in vgg.make_layers(vgg.cfgs["E"]).state_dict().items()}
    torch.save(state, file, _use_new_zipfile_serialization=False)
    return file
