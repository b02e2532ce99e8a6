"""The HTML report: one file that needs no server and no network."""

import base64
import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import jinja2
import matplotlib
import msgspec
import numpy as np

from ..images.pixels import encode
from ..runtime.files import write_whole
from ..runtime.progress import counted, log, progress_bar
from ..settings import LABELS
from ..store.reader import Sample
from .survey import Survey
from .text import curate_command, findings, overview
from .views import BOX_COLOUR, FULL_REFLECTION, VIEWS, View, details, extra_view, pictures

MOST_PICTURED = 200
_PICTURE_BYTES = 36_000_000
_LONG_SIDE = 560
# From the start of a path or an address to its last separator. A colon and a space end a path in every message.
_FOLDERS = re.compile(r"""(?<![^\s'"(])(?:/|[A-Za-z]:\\|\w+://)(?:(?!: ).)*[/\\](?=[^/\\\s])""")


def write_page(survey: Survey, summary: dict[str, Any], chosen: list[int], path: Path) -> None:
    """Statistics cover every sample. Pictures cover `chosen`, or else a selection that the page states."""
    summary, contents = _without_folders(summary), survey.contents
    records = survey.describe(range(len(survey.rows)))
    records = _without_folders(records) if any(one["id"].startswith("/") for one in records) else records
    wanted = list(dict.fromkeys(chosen)) or _selection(records)[:MOST_PICTURED]
    pictured = _draw(survey, wanted)
    if unfitting := len(wanted) - len(pictured) if chosen else 0:
        log.warning(f"The report is full: {counted(unfitting, 'named sample')} got no pictures. Name fewer at a time.")
    failures, found = {one["id"]: one["cause"] for one in summary["failures"]}, findings(summary)
    listed = (row for row in contents.catalog.samples if not contents.is_complete(row))
    unfinished = [{"id": _without_folders(row.id), "source": survey.source_names[row.source]} for row in listed]
    data = {
        "store": summary["store"],
        "columns": list(records[0]) if records else [],
        "rows": [list(record.values()) for record in records],
        "unfinished": [one | {"cause": failures.get(one["id"])} for one in unfinished],
        "pictured": pictured,
        "findings": {finding.kind: finding.cases for finding in found},
        "scoreCounts": summary["scores"]["histogram"] if records else [],
        "labels": LABELS,
        "boxColour": BOX_COLOUR,
        "views": [
            {
                "title": view.title,
                "low": view.low,
                "high": view.high,
                "ramp": view.colours and _ramp(view)[::5].tolist(),
            }
            for view in (*VIEWS, *map(extra_view, summary["extra"]))
        ],
    }
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "page_files"), autoescape=True)
    templates.filters["count"] = "{:,}".format
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = templates.get_template("page.html").render(
        name=survey.contents.path.name,
        summary=summary,
        overview=overview(summary),
        findings=found,
        curate=curate_command(summary),
        pictured=len(pictured),
        named=len(wanted) if chosen else 0,
        gives_boxes=bool(summary["boxes"].keys() - {"not asked"}),
        is_imported=contents.is_imported,
        full_reflection=round(255 * FULL_REFLECTION),
        data=data,
    )
    write_whole(path, page.encode())


def is_page(file: IO[bytes]) -> bool:
    return "· fumo priors</title>".encode() in file.read(2000)


def _without_folders(value: Any) -> Any:
    """The summary with each absolute path cut to its last name, as a report is made to be sent to others."""
    if isinstance(value, dict):
        return {key: _without_folders(one) for key, one in value.items()}
    if isinstance(value, list):
        return [_without_folders(one) for one in value]
    return _FOLDERS.sub("", value) if isinstance(value, str) else value


def _selection(records: list[dict[str, Any]]) -> list[int]:
    """Indices in order of interest, taking turns among the lists that the gallery can show."""
    indices = range(len(records))
    by_intensity = sorted(indices, key=lambda index: -records[index]["intensity"])
    paired = [index for index in indices if records[index]["agreement"] is not None]
    lists = [
        [index for index in indices if records[index]["flags"]],
        by_intensity,
        sorted(paired, key=lambda index: records[index]["agreement"]),
        [index for index in by_intensity if records[index]["box_status"] in ("none", "unreadable")],
        by_intensity[::-1],
        list(indices[:: max(1, 5 * len(records) // MOST_PICTURED)]),
    ]
    turns = itertools.chain.from_iterable(itertools.zip_longest(*(one[:MOST_PICTURED] for one in lists)))
    return [index for index in dict.fromkeys(turns) if index is not None]


def _draw(survey: Survey, wanted: list[int]) -> dict[int, dict[str, Any]]:
    """As many as fit in the page."""
    pictured, spent = {}, 0
    with ThreadPoolExecutor(4) as pool:
        rendered = pool.map(lambda index: _render(survey, index), wanted)
        for index, content in zip(wanted, progress_bar("Drawing", len(wanted), over=rendered), strict=False):
            if (spent := spent + len(msgspec.json.encode(content))) > _PICTURE_BYTES:
                pool.shutdown(cancel_futures=True)
                break
            pictured[index] = content
    return pictured


def _render(survey: Survey, index: int) -> dict[str, Any]:
    row = survey.rows[index]
    images = {}
    for view, picture in pictures(Sample(survey.contents, row), _LONG_SIDE).items():
        if view.colours:
            levels = np.clip((picture - view.low) * (255 / (view.high - view.low)), 0, 255).round()
            picture = _ramp(view)[levels.astype(np.uint8)]
        images[view.title] = "data:image/jpeg;base64," + base64.b64encode(encode(picture, ".jpg", 78)).decode()
    return details(survey.contents, row) | {"images": images}


def _ramp(view: View) -> np.ndarray:
    """(256, 3) uint8."""
    return matplotlib.colormaps[view.colours or "gray"](np.arange(256), bytes=True)[:, :3]
