"""A labelled PNG sheet: one row for each sample, one column for each view."""

import io
import textwrap
import warnings
from pathlib import Path
from typing import IO

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from ..errors import FumoError
from ..images import png
from ..runtime.files import write_whole
from ..store.reader import Sample
from .summary import Survey
from .views import BOX_COLOUR, SCORES, TARGET, VIEWS, View, pictures

_MAKER = "fumo inspect"
_DEFAULT_ROWS, _MOST_ROWS = 6, 40
# In inches, at 100 pixels each.
_PANEL, _GAP, _LABELS, _TITLES, _LEGENDS = 2.8, 0.08, 1.7, 0.35, 0.55


def write_sheet(survey: Survey, chosen: list[int], path: Path) -> None:
    """Draw `chosen`, or else a few samples from the strongest intensity to the weakest."""
    if not survey.rows:
        raise FumoError("The store has no complete sample to draw.")
    if len(chosen) > _MOST_ROWS:
        raise FumoError(f"A sheet holds up to {_MOST_ROWS} samples. Use --html for more.")
    if not chosen:
        ranked = np.argsort([-one.mean_intensity for one in survey.statistics])
        chosen = ranked[np.unique(np.linspace(0, len(ranked) - 1, _DEFAULT_ROWS).round().astype(int))].tolist()
    samples = [Sample(survey.contents, survey.rows[index]) for index in chosen]
    drawn = [pictures(Sample(survey.contents, survey.rows[index]), 420) for index in chosen]
    columns = [view for view in VIEWS if view == SCORES or (view != TARGET and any(view in row for row in drawn))]
    heights = [_PANEL * min(1.2, max(0.35, one.source_shape[0] / one.source_shape[1])) for one in samples]
    width, height = (_LABELS + len(columns) * (_PANEL + _GAP), _TITLES + sum(heights) + len(heights) * _GAP + _LEGENDS)
    figure = Figure((width, height), dpi=100)

    def panel(column: int, top: float, tall: float, inset: float = 0) -> Axes:
        left = _LABELS + column * (_PANEL + _GAP) + inset
        return figure.add_axes((left / width, 1 - (top + tall) / height, (_PANEL - 2 * inset) / width, tall / height))

    top = _TITLES
    for sample, row, tall, record in zip(samples, drawn, heights, survey.describe(chosen), strict=True):
        lines = [*textwrap.wrap(sample.id, 22)[-4:], "", f"intensity {record['intensity']:.2f}"]
        lines += [] if record["agreement"] is None else [f"agreement {record['agreement']:.2f}"]
        lines += [f"boxes: {record['box_status']}"]
        middle = 1 - (top + tall / 2) / height
        figure.text(0.1 / width, middle, "\n".join(lines), va="center", fontsize=8.5, parse_math=False)
        for column, view in enumerate(columns):
            _draw(panel(column, top, tall), view, sample, row.get(view))
        top += tall + _GAP
    for column, view in enumerate(columns):
        centre = (_LABELS + column * (_PANEL + _GAP) + _PANEL / 2) / width
        figure.text(centre, 1 - _TITLES / 2 / height, view.title, ha="center", va="center", fontsize=10.5)
        if view.colours:
            scale = ScalarMappable(Normalize(view.low, view.high), view.colours)
            legend = figure.colorbar(scale, cax=panel(column, top + 0.05, 0.12, 0.2), orientation="horizontal")
            legend.ax.tick_params(labelsize=8)

    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # Names may be in any script.
        figure.savefig(file, format="png", metadata={"Software": _MAKER})
    write_whole(path, file.getvalue())


def is_sheet(file: IO[bytes]) -> bool:
    return png.texts(file).get("Software") == _MAKER


def _draw(axes: Axes, view: View, sample: Sample, picture: np.ndarray | None) -> None:
    axes.set_axis_off()
    height, width = sample.source_shape
    extent = (0, width, height, 0)
    if view == SCORES:
        picture = sample.scores
        extent = (0, picture.shape[1] * sample.patch, picture.shape[0] * sample.patch, 0)
        for x1, y1, x2, y2 in sample.boxes:
            axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color=BOX_COLOUR, linewidth=1.5))
    if picture is not None:
        smoothing = "nearest" if view == SCORES else "auto"
        axes.imshow(picture, view.colours, vmin=view.low, vmax=view.high, extent=extent, interpolation=smoothing)
    axes.set(xlim=(0, width), ylim=(height, 0))
