"""Between images in [0, 1] and the latents that the coarse U-Net works on."""

from diffusers import AutoencoderKL
from torch import Tensor, nn
from torch.nn import functional as F


class StableAutoencoder(nn.Module):
    def __init__(self, vae: AutoencoderKL) -> None:
        super().__init__()
        self.vae = vae
        self.factor = 2 ** (len(vae.config.block_out_channels) - 1)

    def encode_mixed(self, mixed: Tensor, noise: Tensor | None = None) -> Tensor:
        """A sample of the latent, from standard normal `noise` of its shape, or else its mode."""
        latent = self.vae.encode(2 * mixed - 1).latent_dist
        mean = latent.mean.float()
        return (mean if noise is None else mean + latent.std * noise) * self.vae.config.scaling_factor

    def encode_target(self, target: Tensor, mixed: Tensor, noise: Tensor | None) -> Tensor:
        return self.encode_mixed(target, noise)

    def decode(self, latent: Tensor, mixed: Tensor) -> Tensor:
        return self.vae.decode(latent / self.vae.config.scaling_factor).sample.float() / 2 + 0.5


class FixedAutoencoder(nn.Module):
    """Half-size pixels, folded 2×2 into channels. A target's latent is its difference from the mixed image.

    A U-Net that trains for minutes could not learn to redraw a photo; this way the photo supplies the detail.
    """

    factor = 4
    channels = 12
    _SCALE = 4  # Brings typical values near unit variance.

    def encode_mixed(self, mixed: Tensor, noise: Tensor | None = None) -> Tensor:
        return self._fold(mixed - 0.5)

    def encode_target(self, target: Tensor, mixed: Tensor, noise: Tensor | None) -> Tensor:
        return self._fold(target - mixed)

    def decode(self, latent: Tensor, mixed: Tensor) -> Tensor:
        return mixed + F.interpolate(F.pixel_shuffle(latent.float() / self._SCALE, 2), scale_factor=2, mode="bilinear")

    def _fold(self, image: Tensor) -> Tensor:
        return F.pixel_unshuffle(F.avg_pool2d(image, 2), 2) * self._SCALE
