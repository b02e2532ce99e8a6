"""Scores as text and as CSV."""

import csv
import io
from typing import Any

from .metrics import IDENTICAL_PSNR


def as_table(scores: dict[str, Any], per_image: bool) -> str:
    rows = _rows(scores, per_image)
    rows[1:] = [[f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows[1:]]
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    at_size = f" at short side {scores['size']}" if scores["size"] else ""
    if capped := scores["capped"]:
        lines.append(
            f"{capped:,} of the {scores['count']:,} PSNR scores were capped at {IDENTICAL_PSNR:g} dB, as the output "
            "equals its target. That lifts the mean."
        )
    return "\n".join([f"Protocol: {scores['protocol']}{at_size}", *lines])


def as_csv(scores: dict[str, Any]) -> str:
    """A row for each image, each dataset and the whole."""
    header, *rows = _rows(scores, per_image=True)
    levels = ["image"] * scores["count"] + ["dataset"] * len(scores["datasets"]) + ["all"]
    records, text = [*scores["images"], *scores["datasets"].values(), scores], io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["protocol", "level", *header, "capped"])
    for level, (name, *figures), one in zip(levels, rows, records, strict=True):
        # A spreadsheet would run a name that begins like a formula.
        guarded = "'" * (name.lstrip()[:1] in tuple("=+-@")) + name
        writer.writerow([scores["protocol"], level, guarded, *figures, one["capped"]])
    return text.getvalue()


def _rows(scores: dict[str, Any], per_image: bool) -> list[list[Any]]:
    named = [(image["id"], image) for image in scores["images"] if per_image]
    named += [*scores["datasets"].items(), ("all", scores)]
    names = list(scores["input"])
    return [["name", "count", *(column for name in names for column in (name, f"input_{name}"))]] + [
        [label, one.get("count", 1), *(figure for name in names for figure in (one[name], one["input"][name]))]
        for label, one in named
    ]
