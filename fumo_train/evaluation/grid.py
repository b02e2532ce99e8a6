"""A labelled grid of pictures."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fumo_priors.interface import resize

_GAP = 4


class Panel(NamedTuple):
    image: np.ndarray  # (H, W, 3) uint8
    caption: str
    name: str = ""  # Under the caption.


def draw_grid(columns: Sequence[str], rows: Sequence[Sequence[Panel]], width: int) -> np.ndarray:
    """(H, W, 3) uint8, with the titles on top and a caption under each panel. Each panel is `width` wide."""
    # Matplotlib's font has far more letters than Pillow's, and finding it needs no slow import.
    fonts = Path(getattr(find_spec("matplotlib"), "origin", "")).parent / "mpl-data/fonts/ttf"
    font = ImageFont.truetype(fonts / "DejaVuSans.ttf", size := max(12, width // 22))
    line = round(1.7 * size)
    heights = [max(1, min(2 * width, round(width * row[0].image.shape[0] / row[0].image.shape[1]))) for row in rows]
    sheet = Image.new(
        "RGB", (len(rows[0]) * (width + _GAP) + _GAP, line + sum(heights) + len(rows) * 2 * line), "white"
    )
    pen = ImageDraw.Draw(sheet)

    def write(column: int, top: int, text: str) -> None:
        text = " ".join(text.split())[-200:]
        while pen.textlength(text, font) > width:  # The end of a name tells more than its start.
            text = "…" + text[2:]
        pen.text((_GAP + column * (width + _GAP) + width / 2, top + line / 2), text, "black", font, anchor="mm")

    for column, title in enumerate(columns):
        write(column, 0, title)
    top = line
    for row, height in zip(rows, heights, strict=True):
        for column, (image, caption, name) in enumerate(row):
            fitting = min(width, max(1, round(height * image.shape[1] / image.shape[0])))
            small = Image.fromarray(resize(np.ascontiguousarray(image), (height, fitting)))
            sheet.paste(small, (_GAP + column * (width + _GAP) + (width - fitting) // 2, top))
            write(column, top + height, caption)
            write(column, top + height + line - size // 3, name)
        top += height + 2 * line
    return np.asarray(sheet)
