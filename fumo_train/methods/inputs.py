"""The one way from a batch to a network's inputs, and from its outputs to images by name."""

from torch import Tensor, nn

from fumo_priors.interface import high_frequency

Images = dict[str, Tensor]  # By name, each (B, C, H, W).


def model_inputs(images: Images) -> Images:
    """`mixed` and any priors, with the two views of `residual`, which are scaled over each whole sample."""
    if "residual" not in images:
        return {"mixed": images["mixed"]}
    residual = images["residual"]
    low, high = (extreme((1, 2, 3), keepdim=True) for extreme in (residual.amin, residual.amax))
    return {name: images[name] for name in ("mixed", "intensity", "residual")} | {
        "high_frequency": high_frequency(residual.permute(0, 2, 3, 1))[:, None],
        "scaled_residual": (residual - low) / (high - low).clamp(min=1e-6),
    }


def run_network(network: nn.Module, images: Images) -> Images:
    return named_outputs(network(model_inputs(images)))


def named_outputs(outputs: Images | Tensor) -> Images:
    """In [0, 1] before clamping: `result`, and whatever else the network estimates."""
    return {"result": outputs} if isinstance(outputs, Tensor) else outputs
