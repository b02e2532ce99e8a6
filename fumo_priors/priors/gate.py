"""The gate and its view of the residual, in operations that NumPy arrays and torch tensors share."""

from typing import Any

BETA_MAX = 0.25


def high_frequency(residual: Any) -> Any:
    """(..., H, W) in [0, 1], from a signed (..., H, W, 3) residual."""
    magnitude = abs(residual).mean(-1)
    return (magnitude / magnitude.mean((-2, -1))[..., None, None].clip(min=1e-6)).clip(0, 1)


def gate(intensity: Any, high_frequency: Any, beta: Any = BETA_MAX, beta_max: float = BETA_MAX) -> Any:
    """Factors in [1, 1 + beta_max], from two maps of one shape in [0, 1]."""
    return (1 + beta * intensity * high_frequency).clip(1, 1 + beta_max)
