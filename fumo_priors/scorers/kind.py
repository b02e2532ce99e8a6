"""What a scorer declares about itself. Nothing outside its own module asks which one it is."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from ..priors.evidence import Evidence
from ..settings import ScorerIdentity, ScorerSettings, Settings


class Scorer(Protocol):
    photos_in_flight: int  # How many threads should call `fill` at once to keep it busy.

    def fill(self, image: np.ndarray, evidence: Evidence) -> None:
        """Complete `evidence` in place for an (H, W, 3) uint8 photo, or raise `BadInput`."""

    def close(self) -> None:
        """Free the model, and end any `fill` that is waiting for it."""


@dataclass(frozen=True)
class ScorerKind:
    # From settings, a store's earlier identity and whether a server has the model. None if it is another kind's.
    pin: Callable[[ScorerSettings, ScorerIdentity | None, bool], ScorerIdentity | None]
    # The path is the store or the run that the identity is from. None where priors are imported, not scored.
    load: Callable[[ScorerIdentity, Settings, Path], Scorer] | None
    is_papers_prior: bool = False
    reads_prompts: bool = False  # Then it is a language model, which is large and runs on a backend.
    gives_boxes: bool = False
    head: Callable[[str], Path] | None = None  # By model, the file that stores and runs keep a copy of.
