"""The networks. They know nothing of stores or of the training loop."""

from torch import Tensor, nn

from fumo_priors.gate import high_frequency

Images = dict[str, Tensor]  # By name, each (B, C, H, W).


class RemovalModel(nn.Module):
    """From `model_inputs` to images in [0, 1] before clamping: `result`, and whatever else it estimates."""

    multiple: int  # Of which both sides of the input must be.
    needs_priors = True

    def enable_gradient_checkpointing(self) -> None:
        raise NotImplementedError


def model_inputs(images: Images) -> Images:
    """`mixed` and `intensity`, with the two views of `residual`, which are scaled over each whole sample."""
    if "residual" not in images:
        return {"mixed": images["mixed"]}
    residual = images["residual"]
    low, high = (extreme((1, 2, 3), keepdim=True) for extreme in (residual.amin, residual.amax))
    return {
        "mixed": images["mixed"],
        "intensity": images["intensity"],
        "high_frequency": high_frequency(residual.permute(0, 2, 3, 1))[:, None],
        "scaled_residual": (residual - low) / (high - low).clamp(min=1e-6),
    }
