"""The FUMO authors' procedure, written plainly from its description, for every ratio to be measured against."""

import random

import cv2
import numpy as np
import torch
from diffusers.models.attention_processor import AttnProcessor2_0
from PIL import Image
from torch import nn
from torch.nn import functional as F

from fumo_priors.settings import LABELS, ScorerSettings


def patch_size(height, width):
    return next(patch for long_side, patch in ScorerSettings().patch_sizes if max(height, width) > long_side)


def score(path, model, processor, box_tokens):
    """One `generate` call for each patch, and then one for the boxes on the whole photo."""
    from qwen_vl_utils import process_vision_info

    def generate(image, prompt, tokens):
        content = [{"type": "image", "image": Image.fromarray(image)}, {"type": "text", "text": prompt}]
        messages = [{"role": "user", "content": content}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=[text], images=process_vision_info(messages)[0], return_tensors="pt").to(model.device)
        return model.generate(
            **inputs, max_new_tokens=tokens, do_sample=False, output_logits=True, return_dict_in_generate=True
        )

    image = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)
    height, width = image.shape[:2]
    patch, labels = patch_size(height, width), processor.tokenizer.convert_tokens_to_ids(list(LABELS))
    padded = cv2.copyMakeBorder(image, 0, -height % patch, 0, -width % patch, cv2.BORDER_REPLICATE)
    scores = []
    for top in range(0, height, patch):
        for left in range(0, width, patch):
            output = generate(padded[top : top + patch, left : left + patch], ScorerSettings().patch_prompt, 1)
            scores.append(float(output.logits[0][0, labels].float().softmax(0).cpu() @ torch.arange(1.0, 6)))
    generate(image, ScorerSettings().box_prompt.format(width=width, height=height), box_tokens)
    return np.array(scores)


def intensity(image, scores, boxes):
    height, width = image.shape[:2]
    patch = patch_size(height, width)
    field = scores.repeat(patch, 0).repeat(patch, 1)[:height, :width].copy()
    for x1, y1, x2, y2 in boxes.astype(int):
        field[y1:y2, x1:x2] = np.minimum(1.5 * field[y1:y2, x1:x2], 3.8)
    guide = cv2.GaussianBlur(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), (23, 23), 0)
    return (np.clip(cv2.ximgproc.guidedFilter(guide, field, int(1.5 * patch), 0.01**2), 1, 4) - 1) / 3


def residual(images):
    """Of (B, 3, H, W) float32."""
    taps = images.new_tensor([1, 2, 1])
    kernel, total = (taps[:, None] * taps / 16).expand(3, 1, 3, 3), 0
    for dilation in (1, 2, 4, 8, 16):
        blurred = F.conv2d(F.pad(images, (dilation,) * 4, mode="replicate"), kernel, dilation=dilation, groups=3)
        total, images = total + (images - blurred), blurred
    return total


def as_tensor(image):
    return torch.from_numpy(image).permute(2, 0, 1)[None].contiguous() / 255


def load_example(mixed, target, prior, crop):
    """Decode at full size, then resize, crop, flip and jitter with torchvision."""
    from torchvision import transforms
    from torchvision.transforms import functional as T

    images = [Image.open(path).convert("RGB") for path in (mixed, target)] + [torch.from_numpy(np.load(prior))[None]]
    images = [T.resize(image, crop) for image in images]
    box = transforms.RandomCrop.get_params(images[0], (crop, crop))
    images = [T.crop(image, *box) for image in images]
    for flip in (T.hflip, T.vflip):
        images = list(map(flip, images)) if random.random() < 0.5 else images
    changes = [
        (adjust, random.uniform(0.8, 1.2)) for adjust in (T.adjust_brightness, T.adjust_contrast, T.adjust_saturation)
    ]
    for adjust, amount in [*changes, (T.adjust_hue, random.uniform(-0.1, 0.1))]:
        images[:2] = [adjust(image, amount) for image in images[:2]]
    return T.to_tensor(images[0]), T.to_tensor(images[1]), images[2]


class _NoPixelBranch(nn.Module):
    def forward(self, _):
        return 0


class Coarse:
    """diffusers' own forward passes, on the networks of a fumo coarse model."""

    def __init__(self, model):
        self.vae, self.unet, self.control = model.autoencoder.vae, model.unet, model.control
        self.levels, self.factor = model.alphas_cumprod, model.autoencoder.factor
        self.control.controlnet_cond_embedding = _NoPixelBranch()
        self.control.controlnet_down_blocks = nn.ModuleList(nn.Identity() for _ in range(12))
        self.control.controlnet_mid_block = nn.Identity()

    def __enter__(self):
        """Meanwhile the networks have diffusers' own attention and torch's own memory layout."""
        self._ours = next(iter(self.unet.attn_processors.values()))
        for network in (self.unet, self.control):
            network.set_attn_processor(AttnProcessor2_0())
        for network in (self.vae, self.unet, self.control):
            nn.Module.to(network, memory_format=torch.contiguous_format)
        return self

    def __exit__(self, *_):
        for network in (self.unet, self.control):
            network.set_attn_processor(self._ours)

    def encode(self, image):
        with torch.no_grad():
            return self.vae.encode(2 * image - 1).latent_dist.sample() * self.vae.config.scaling_factor

    def denoise(self, noisy, t, prompt, mixed, prior, detail):
        detail = detail.abs().mean(1, keepdim=True)
        detail = (detail / detail.mean().clamp(min=1e-6)).clamp(0, 1)

        def gated(values):
            first, second = (F.interpolate(one, values.shape[2:], mode="area") for one in (prior, detail))
            return values * (1 + 0.25 * first * second).clamp(1, 1.25)

        down, middle = self.control(self.encode(mixed), t, prompt, None, return_dict=False)
        extra = {
            "down_block_additional_residuals": list(map(gated, down)),
            "mid_block_additional_residual": gated(middle),
        }
        return self.unet(noisy, t, prompt, **extra).sample

    def loss(self, mixed, target, prior, prompt):
        clean, t = self.encode(target), torch.randint(1000, (1,), device=mixed.device)
        noise = torch.randn_like(clean)
        last, wanted = (
            level.sqrt() * clean + (1 - level).sqrt() * noise for level in (self.levels[-1], self.levels[t])
        )
        return F.mse_loss(self.denoise(last, t, prompt, mixed, prior, residual(mixed)), wanted)

    @torch.no_grad()
    def refiner_input(self, mixed, prior, prompt):
        detail = residual(mixed)
        zeros = mixed.new_zeros(1, 4, *(side // self.factor for side in mixed.shape[2:]))
        latent = self.denoise(zeros, 0, prompt, mixed, prior, detail)
        result = self.vae.decode(latent / self.vae.config.scaling_factor).sample / 2 + 0.5
        return torch.cat([mixed, result, (detail - detail.min()) / (detail.max() - detail.min()), prior], dim=1)


class _Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width, 1, 1)), nn.Parameter(torch.zeros(width, 1, 1))

    def forward(self, x):
        centred = x - x.mean(1, keepdim=True)
        return centred / (centred.pow(2).mean(1, keepdim=True) + 1e-6).sqrt() * self.weight + self.bias


class _Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        depthwise = nn.Conv2d(2 * width, 2 * width, 3, padding=1, groups=2 * width)
        self.first = nn.Sequential(_Norm(width), nn.Conv2d(width, 2 * width, 1), depthwise)
        self.second = nn.Sequential(_Norm(width), nn.Conv2d(width, 2 * width, 1))
        self.attention, self.first_out, self.second_out = (nn.Conv2d(width, width, 1) for _ in range(3))
        self.scales = nn.Parameter(torch.zeros(2, width, 1, 1))

    def forward(self, x):
        gated = torch.mul(*self.first(x).chunk(2, dim=1))
        x = x + self.scales[0] * self.first_out(gated * self.attention(gated.mean((2, 3), keepdim=True)))
        return x + self.scales[1] * self.second_out(torch.mul(*self.second(x).chunk(2, dim=1)))


def refiner():
    """NCHW, with LayerNorm written out."""

    class Level(nn.Module):
        def __init__(self, width, counts):
            super().__init__()
            self.before, self.after = nn.Sequential(*(_Block(width) for _ in range(counts[0]))), _Block(width)
            inner = Level(2 * width, counts[1:]) if counts[1:] else _Block(2 * width)
            up = nn.Conv2d(2 * width, 4 * width, 1, bias=False)
            self.inner = nn.Sequential(nn.Conv2d(width, 2 * width, 2, stride=2), inner, up, nn.PixelShuffle(2))

        def forward(self, x):
            x = self.before(x)
            return self.after(x + self.inner(x))

    return nn.Sequential(nn.Conv2d(10, 64, 3, padding=1), Level(64, [1, 1, 1, 28]), nn.Conv2d(64, 3, 3, padding=1))
