"""One method's scores, as text and as CSV."""

import csv
import io
from typing import Any

from .metrics import IDENTICAL_PSNR, INPUT, METRICS


def methods_in(scores: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each method's record, from either form of `evaluate`'s result."""
    return scores["methods"] if "methods" in scores else {scores["name"]: scores}


def heading(scores: dict[str, Any]) -> str:
    size = scores["size"]
    at_size = " at the published size" if size == "published" else f" at short side {size}" if size else ""
    return f"Protocol: {scores['protocol']}{at_size}"


def capped_notes(scores: dict[str, Any]) -> list[str]:
    return [
        f"{one['capped']:,} of the {one['count']:,} PSNR scores{f' of {name}' * ('methods' in scores)} were capped at "
        f"{IDENTICAL_PSNR:g} dB, as the output equals its target. That lifts the mean."
        for name, one in methods_in(scores).items()
        if one["capped"]
    ]


def aligned(rows: list[list[str]], left: int) -> list[str]:
    """The first `left` columns are flush left, and the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = ([*map(str.ljust, row[:left], widths), *map(str.rjust, row[left:], widths[left:])] for row in rows)
    return ["  ".join(row).rstrip() for row in padded]


def as_table(scores: dict[str, Any], per_image: bool) -> str:
    lines = [heading(scores)]
    for name, record in methods_in(scores).items():
        rows = _rows(record, per_image)
        cells = [[f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in row[1:-1]] for row in rows]
        lines += [*(["", name] if "methods" in scores else []), *aligned(cells, left=1)]
    return "\n".join([*lines, *capped_notes(scores)])


def as_csv(scores: dict[str, Any]) -> str:
    """A row for each image, each dataset and the whole. Several methods get a last column with their names."""
    text, several = io.StringIO(), "methods" in scores
    writer = csv.writer(text, lineterminator="\n")
    for number, (method, record) in enumerate(methods_in(scores).items()):
        header, *rows = _rows(record, per_image=True)
        writer.writerows([] if number else [["protocol", *header, *["method"] * several]])
        for level, name, *figures in rows:
            writer.writerow([scores["protocol"], level, _as_text(name), *figures, *[_as_text(method)] * several])
    return text.getvalue()


def _as_text(name: str) -> str:
    """A spreadsheet would run a name that begins like a formula."""
    return "'" * (name.lstrip()[:1] in tuple("=+-@")) + name


def _rows(record: dict[str, Any], per_image: bool) -> list[list[Any]]:
    named = [("image", image["id"], image) for image in record["images"] if per_image]
    named += [("dataset", name, one) for name, one in record["datasets"].items()] + [("all", "all", record)]
    columns = [(whose, name) for name in METRICS if name in record for whose in ("", INPUT) if record.get(whose, True)]
    header = ["level", "name", "count", *("_".join(filter(None, column)) for column in columns), "capped"]
    return [header] + [
        [level, label, one.get("count", 1), *(one.get(whose, one).get(n, "") for whose, n in columns), one["capped"]]
        for level, label, one in named
    ]
