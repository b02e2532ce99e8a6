"""What each kind of run optimises. The loop knows objectives only through this class."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from ..augment import Example
from ..data import Batch

Validation = tuple[dict[str, float], np.ndarray | None]  # Figures by name, and an (H, W, 3) uint8 picture.


class Objective(nn.Module):
    model: Any  # What the run's weights hold. Its `config` is enough to build it again.
    best_by: str  # The validation figure whose highest value marks the best weights.

    def example(self, index: int) -> Example:
        raise NotImplementedError

    def forward(self, batch: Batch, step: int) -> dict[str, Tensor]:
        """Weighted (B,) losses by name, whose sum is minimised. `step` counts from 1."""
        raise NotImplementedError

    def validate(self) -> Validation | None:
        """None if there is nothing held out."""
        raise NotImplementedError

    def helpers(self) -> nn.Module | None:
        """What trains beside the model with an optimiser of its own, and is needed only to continue."""
        return None

    def helpers_learn_at(self, step: int) -> bool:
        return True

    def reached(self, step: int) -> None:
        """Called after each step, for a model that has to know where its schedule stands."""
