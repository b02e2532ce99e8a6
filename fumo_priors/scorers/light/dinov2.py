"""DINOv2's forward pass on its published weights. Importing transformers would take longer than cleaning a photo."""

import functools
import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F

from ...errors import FumoError
from ...settings import Shape

_FEW_TOKENS = 1024  # Up to here, plain products beat the CPU's fused attention in bfloat16.

Weights = dict[str, Tensor]


class Dinov2:
    """Frozen, and only as deep as `depth`. `folder` is as transformers saves a `Dinov2Model`."""

    def __init__(self, folder: Path, depth: int, device: torch.device) -> None:
        config, files = json.loads((folder / "config.json").read_bytes()), sorted(folder.glob("*.safetensors"))
        if config["model_type"] != "dinov2" or not files:
            raise FumoError(f"The backbone must be a DINOv2 with .safetensors weights, and {folder} is not.")
        if depth > config["num_hidden_layers"]:
            raise FumoError(f"The backbone has {config['num_hidden_layers']} layers, so `layers` cannot name {depth}.")
        self.patch, self.width, self.device = config["patch_size"], config["hidden_size"], device
        self._heads, self._epsilon, self._depth = config["num_attention_heads"], config["layer_norm_eps"], depth
        self._saved = {name.removeprefix("dinov2."): one for file in files for name, one in load_file(file).items()}
        self._weights, self._positions = functools.cache(self._cast), functools.lru_cache(16)(self._interpolate)

    def __call__(self, images: Tensor) -> list[Tensor]:
        """Each layer's (B, 1 + patches, width) float32 output, for normalised (B, 3, H, W). It follows autocast."""
        kind, (height, width) = images.device.type, images.shape[2:]
        weights = self._weights(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32)

        def linear(name: str, state: Tensor) -> Tensor:
            return F.linear(state, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

        def norm(name: str, state: Tensor) -> Tensor:
            return F.layer_norm(state, [self.width], weights[f"{name}.weight"], weights[f"{name}.bias"], self._epsilon)

        projection = [weights[f"embeddings.patch_embeddings.projection.{name}"] for name in ("weight", "bias")]
        patches = F.conv2d(images, projection[0], projection[1], self.patch).flatten(2).mT.float()
        state = torch.cat([weights["embeddings.cls_token"].expand(len(images), -1, -1), patches], dim=1)
        state, outputs = state + self._positions((height // self.patch, width // self.patch)), []
        for layer in (f"encoder.layer.{number}" for number in range(self._depth)):
            normed = norm(f"{layer}.norm1", state).to(projection[0].dtype)
            attended = attend(linear(f"{layer}.attention.all", normed), self._heads)
            state = state + linear(f"{layer}.attention.output.dense", attended)
            normed = norm(f"{layer}.norm2", state)
            if f"{layer}.mlp.fc1.weight" in weights:
                fed = linear(f"{layer}.mlp.fc2", F.gelu(linear(f"{layer}.mlp.fc1", normed)))
            else:  # The largest model's SwiGLU.
                gates, values = linear(f"{layer}.mlp.weights_in", normed).chunk(2, dim=-1)
                fed = linear(f"{layer}.mlp.weights_out", F.silu(gates) * values)
            outputs.append(state.add_(fed))
        return outputs

    def _cast(self, dtype: torch.dtype) -> Weights:
        """Once, as autocast would convert frozen weights anew in every call."""
        weights = {
            name: one.float()
            for name, one in self._saved.items()
            if not name.startswith("encoder.layer.") or int(name.split(".")[2]) < self._depth
        }
        for number in range(self._depth):
            _join(weights, f"encoder.layer.{number}")
        exact = ("norm", "cls_token")
        return {
            name: one.to(self.device, torch.float32 if any(word in name for word in exact) else dtype)
            for name, one in weights.items()
        }

    def _interpolate(self, grid: Shape) -> Tensor:
        saved = self._saved["embeddings.position_embeddings"].float()
        side = round((saved.shape[1] - 1) ** 0.5)
        square = saved[:, 1:].unflatten(1, (side, side)).permute(0, 3, 1, 2)
        return torch.cat([saved[:, :1], F.interpolate(square, grid, mode="bicubic").flatten(2).mT], 1).to(self.device)


def _join(weights: Weights, layer: str) -> None:
    """Makes one product of a layer's three projections, and folds its scales into the products before them."""
    first, second = (weights.pop(f"{layer}.layer_scale{number}.lambda1") for number in (1, 2))
    scaled = {"attention.output.dense": first, "mlp.fc2": second, "mlp.weights_out": second}
    for kind in ("weight", "bias"):
        names = [f"{layer}.attention.attention.{name}.{kind}" for name in ("query", "key", "value")]
        if names[0] in weights:
            weights[f"{layer}.attention.all.{kind}"] = torch.cat([weights.pop(name) for name in names])
        for name, scale in scaled.items():
            if (key := f"{layer}.{name}.{kind}") in weights:
                weights[key] = weights[key] * (scale[:, None] if kind == "weight" else scale)


def attend(projected: Tensor, heads: int) -> Tensor:
    """(B, tokens, width), from each token's query, key and value side by side."""
    query, key, value = projected.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    if query.is_cpu and query.dtype == torch.bfloat16 and query.shape[2] <= _FEW_TOKENS:
        attended = (query * query.shape[3] ** -0.5 @ key.mT).softmax(-1) @ value
    else:
        attended = F.scaled_dot_product_attention(query, key, value)
    return attended.transpose(1, 2).flatten(2)
