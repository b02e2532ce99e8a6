"""RAGNet's own losses. Each gives (B,)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fumo_priors import FumoError
from fumo_priors.interface import expanded, require_path

from ...data.augment import LUMA
from ..losses import download, l1, sample_mean

_HEAVY, _WEAK = 0.3, 0.01
_EPSILON = 1e-8
_VGG_WEIGHTS = {2: 1 / 2.6, 7: 1 / 4.8, 12: 1 / 3.7, 21: 1 / 5.6, 30: 10 / 1.5}  # conv1_2 to conv5_2, by index.


def exclusion(scene: Tensor, reflection: Tensor) -> Tensor:
    """How much the two layers share their edges, over three scales and both directions."""
    terms = []
    for _ in range(3):
        for axis in (2, 3):
            ours, theirs = scene.diff(dim=axis), reflection.diff(dim=axis)
            balance = (2 * sample_mean(ours.abs()) / (sample_mean(theirs.abs()) + _EPSILON))[:, None, None, None]
            shared = sample_mean((ours / 2).tanh().square() * (balance * theirs / 2).tanh().square())
            terms.append((shared + _EPSILON**2) ** 0.25)
        scene, reflection = F.avg_pool2d(scene, 2), F.avg_pool2d(reflection, 2)
    return torch.stack(terms).mean(0)


def mask_loss(masks: list[Tensor], reflection: Tensor) -> Tensor:
    """Closes M_diff under heavy reflection and opens both masks under none. Each mask is [M_diff, M_dec]."""
    luma = (reflection * reflection.new_tensor(LUMA)[:, None, None]).sum(1, keepdim=True)
    terms = []
    for mask in masks:
        heavy, weak = (F.adaptive_max_pool2d(one.float(), mask.shape[2:]) for one in (luma > _HEAVY, luma < _WEAK))
        # Channels are averaged first, and 1 − M is |M − 1| for a sigmoid's output.
        difference, decoder = (half.mean(1, keepdim=True, dtype=torch.float32) for half in mask.chunk(2, dim=1))
        terms.append(sample_mean(heavy * difference) + sample_mean(weak * (1 - (difference + decoder) / 2)))
    return torch.stack(terms).sum(0)


class Perceptual(nn.Module):
    """Weighted L1 between VGG-19 features before their ReLUs, without ImageNet normalisation."""

    def __init__(self, file: str | None) -> None:
        from torchvision.models import VGG19_Weights, vgg

        super().__init__()
        need = "The perceptual loss needs VGG-19's weights (`vgg` under [ragnet] names a local file)"
        require_path(file or "", "`vgg` under [ragnet]")
        path = expanded(file) if file else download(VGG19_Weights.IMAGENET1K_V1, need)
        self.layers = vgg.make_layers(vgg.cfgs["E"])[: max(_VGG_WEIGHTS) + 1].requires_grad_(False)
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
            self.layers.load_state_dict({name: state[f"features.{name}"] for name in self.layers.state_dict()})
        except Exception as error:  # Unpickling can raise nearly anything.
            raise FumoError(f"{path} does not hold torchvision's VGG-19 weights: {error!r}") from None
        for layer in self.layers:
            layer.inplace = False

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        terms = []
        for index, layer in enumerate(self.layers):
            first, second = layer(first), layer(second)
            if index in _VGG_WEIGHTS:
                terms.append(_VGG_WEIGHTS[index] * l1(first, second))
        return torch.stack(terms).sum(0)
