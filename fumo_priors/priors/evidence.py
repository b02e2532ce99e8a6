"""What a scorer says about one photo, kept raw so that no change to the maps repeats the scoring."""

from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from ..settings import LABELS, ScorerSettings, Shape
from .boxes import BoxStatus, parse_boxes
from .patches import grid_shape, patch_size


class BoxQuery(Struct, frozen=True, array_like=True, gc=False):
    """The outcome of asking for a photo's boxes. One of `reply` and `error` is set, unless nobody asked."""

    seen: Shape = (0, 0)  # The size at which the model saw the photo.
    extent: Shape = (0, 0)  # The photo's size in the reply's units: `seen`, or 1000×1000 for some models.
    reply: str | None = None
    error: str | None = None


NOT_ASKED = BoxQuery()


@dataclass
class Evidence:
    """Scorers fill this in place, so that a checkpoint can save a photo that is only partly scored."""

    shape: Shape  # Of the source photo.
    patch: int
    logits: np.ndarray  # (rows, columns, 5) float32; NaN where a patch is still to be scored.
    box_query: BoxQuery | None = None  # None while it is still to be made.

    @classmethod
    def blank(cls, shape: Shape, settings: ScorerSettings) -> "Evidence":
        patch = patch_size(shape, settings)
        return cls(shape, patch, np.full((*grid_shape(shape, patch), len(LABELS)), np.nan, np.float32))

    @property
    def unscored(self) -> np.ndarray:
        """(rows, columns) bool."""
        return np.asarray(np.isnan(self.logits).any(axis=-1))

    @property
    def needs_boxes(self) -> bool:
        return self.box_query is None or self.box_query.error is not None

    @property
    def queries_left(self) -> int:
        return int(self.unscored.sum()) + self.needs_boxes

    def boxes(self) -> tuple[np.ndarray, BoxStatus]:
        """(n, 4) float32 x1, y1, x2, y2 in source pixels, and how the query ended."""
        query = self.box_query or NOT_ASKED
        if query.reply is None:
            return np.empty((0, 4), np.float32), "failed" if query.error else "not asked"
        return parse_boxes(query.reply, query.extent, self.shape)
