"""The one-step latent loss."""

import torch
from torch import Tensor

from ..data import Batch
from ..models import model_inputs
from ..settings import CoarseSettings
from .removal import RemovalObjective


def beta_at(step: int, steps: int, settings: CoarseSettings) -> float:
    """0 through the warm-up, then rising to `beta_max` at the last step. Steps count from 1."""
    return settings.beta_max * max(0.0, (step / steps - settings.beta_warmup) / (1 - settings.beta_warmup))


class CoarseObjective(RemovalObjective):
    def forward(self, batch: Batch, step: int) -> dict[str, Tensor]:
        model, settings, mixed = self.model, self.settings.coarse, batch["mixed"]
        # A generator for each sample, so that its noise is the same in any batch and on any device.
        generators = [torch.Generator().manual_seed(seed) for seed in batch["seed"].tolist()]

        def noise_like(latent: Tensor) -> Tensor:
            return torch.stack([torch.randn(latent.shape[1:], generator=one) for one in generators]).to(latent.device)

        with torch.no_grad():
            condition = model.autoencoder.encode_mixed(mixed, noise_like)
            clean = model.autoencoder.encode_target(batch["target"], mixed, noise_like)
        noise = noise_like(clean)
        draws = torch.stack([torch.rand(2, generator=one) for one in generators]).to(mixed.device)
        t = (draws[:, 0] * min(settings.timesteps, len(model.signal_levels))).long()

        def noised(levels: Tensor) -> Tensor:
            return levels.sqrt().view(-1, 1, 1, 1) * clean + (1 - levels).sqrt().view(-1, 1, 1, 1) * noise

        noisy = noised(model.signal_levels[-1]) * (draws[:, 1] >= settings.zero_input).view(-1, 1, 1, 1)
        beta = self._beta(step)
        predicted = model.denoise(condition, model_inputs(batch), beta, noisy, t)
        return {"latent": (predicted - noised(model.signal_levels[t])).square().mean((1, 2, 3))}

    def reached(self, step: int) -> None:
        self.model.config.beta = self._beta(step)

    def _beta(self, step: int) -> float:
        """It never falls, not even when a run is given more steps."""
        return max(self.model.config.beta, beta_at(step, self.settings.train.steps, self.settings.coarse))
