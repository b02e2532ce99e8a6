"""A labelled PNG sheet: one row for each sample, one column for each view."""

import io
import textwrap
import warnings
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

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
from .candidates import Candidate
from .survey import Survey
from .views import BOX_COLOUR, INTENSITY, PHOTO, SCORES, TRUTH, VIEWS, View, pictures, shrunk, true_reflection

_MAKER = "fumo inspect"
FLAG_COLOUR = "#dc2626"
_LONG_SIDE = 420
_DEFAULT_ROWS, _MOST_ROWS = 6, 40
# In inches, at 100 pixels each.
_PANEL, _GAP, _LABELS, _TITLES, _LEGENDS = 2.8, 0.08, 1.7, 0.35, 0.55


class _Row(NamedTuple):
    sample: Sample
    source: str
    notes: list[str]
    flags: list[str]
    pictures: dict[View, np.ndarray]


def write_sheet(survey: Survey, chosen: list[int], path: Path) -> None:
    """Draw `chosen`, or else a few samples from the strongest intensity to the weakest."""
    if not survey.rows:
        raise FumoError("The store has no complete sample to draw.")
    if len(chosen) > _MOST_ROWS:
        raise FumoError(f"A sheet holds up to {_MOST_ROWS} samples. Use --html for more.")
    if not chosen:
        ranked = np.argsort([-one.mean_intensity for one in survey.statistics])
        chosen = ranked[np.unique(np.linspace(0, len(ranked) - 1, _DEFAULT_ROWS).round().astype(int))].tolist()
    rows = []
    for index, record in zip(chosen, survey.describe(chosen), strict=True):
        notes = [f"intensity {record['intensity']:.2f}"]
        notes += [] if record["agreement"] is None else [f"agreement {record['agreement']:.2f}"]
        notes += [] if record["box_status"] == "not asked" else [f"boxes: {record['box_status']}"]
        flags = [flag.kind for flag in survey.flags.get(index, [])]
        drawn = pictures(Sample(survey.contents, survey.rows[index]), _LONG_SIDE)
        rows.append(_Row(Sample(survey.contents, survey.rows[index]), record["source"], notes, flags, drawn))
    present = dict.fromkeys([*VIEWS, *(view for row in rows for view in row.pictures)])
    _write(rows, [view for view in present if view == SCORES or any(view in row.pictures for row in rows)], path)


def write_comparison(candidates: list[Candidate], places: np.ndarray, path: Path) -> None:
    """`places` is (candidates, photos): each one's rows for the samples to draw."""
    views = [replace(INTENSITY, title=f"Intensity: {one.name}") for one in candidates]
    rows, survey = [], candidates[0].survey
    for indices in places.T.tolist():
        samples = [one.sample(index) for one, index in zip(candidates, indices, strict=True)]
        full = {view: one.intensity(sample) / 255 for view, one, sample in zip(views, candidates, samples, strict=True)}
        full[PHOTO], target = samples[0].mixed, samples[0].target
        full |= {} if target is None else {TRUTH: true_reflection(full[PHOTO], target)}
        drawn = {view: shrunk(picture, _LONG_SIDE) for view, picture in full.items()}
        rows.append(_Row(samples[0], survey.source_names[survey.rows[indices[0]].source], [], [], drawn))
    _write(rows, [PHOTO, *views, *[TRUTH] * any(TRUTH in row.pictures for row in rows)], path)


def _write(rows: list[_Row], columns: list[View], path: Path) -> None:
    shapes = [row.sample.source_shape for row in rows]
    heights = [_PANEL * min(1.2, max(0.5, height / width)) for height, width in shapes]
    width, height = (_LABELS + len(columns) * (_PANEL + _GAP), _TITLES + sum(heights) + len(heights) * _GAP + _LEGENDS)
    figure = Figure((width, height), dpi=100)

    def panel(column: int, top: float, tall: float, inset: float = 0) -> Axes:
        left = _LABELS + column * (_PANEL + _GAP) + inset
        return figure.add_axes((left / width, 1 - (top + tall) / height, (_PANEL - 2 * inset) / width, tall / height))

    top = _TITLES
    for row, tall in zip(rows, heights, strict=True):
        lines = [*textwrap.wrap(row.sample.id, 22)[-3:], f"from {row.source[-19:]}", "", *row.notes]
        figure.text(0.1 / width, 1 - top / height, "\n".join(lines), va="top", fontsize=8.5, parse_math=False)
        flagged = "\n".join(f"⚑ {kind}" for kind in dict.fromkeys(row.flags))
        figure.text(
            0.1 / width, 1 - (top + 0.145 * len(lines)) / height, flagged, va="top", fontsize=9, color=FLAG_COLOUR
        )
        for column, view in enumerate(columns):
            _draw(panel(column, top, tall), view, row.sample, row.pictures.get(view))
        top += tall + _GAP
    for column, view in enumerate(columns):
        centre = (_LABELS + column * (_PANEL + _GAP) + _PANEL / 2) / width
        title = "\n".join(textwrap.wrap(view.title, 36)[:2])
        figure.text(centre, 1 - _TITLES / 2 / height, title, ha="center", va="center", fontsize=10, parse_math=False)
        if view.colours:
            scale = ScalarMappable(Normalize(view.low, view.high), view.colours)
            legend = figure.colorbar(scale, cax=panel(column, top + 0.05, 0.12, 0.2), orientation="horizontal")
            if view.is_relative:
                legend.set_ticks([view.low, view.high], labels=["lowest", "highest"])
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
