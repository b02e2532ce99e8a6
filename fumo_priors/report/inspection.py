"""`inspect_store`: the summary of a store, and its pictures on request."""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import FumoError
from ..runtime.files import replaceable
from ..store.contents import Contents
from .summary import summarise
from .survey import Survey


def inspect_store(
    store: str | Path,
    ids: Sequence[str] = (),
    *,
    verify: bool = False,
    against: str | Path | None = None,
    html: str | Path | None = None,
    png: str | Path | None = None,
) -> dict[str, Any]:
    """The summary that `fumo inspect --json` prints (docs/inspect.md). The store is not changed.

    `ids` are described under `details`, and are the samples that `png` and `html` draw. `verify` reads every
    array back. `against` is another store, to be searched for the same pictures.
    """
    # Zarr and the drawing libraries take longer to import than a plain summary takes in all.
    if png:
        from .sheet import is_sheet, write_sheet

        png = replaceable(png, (".png",), is_sheet)
    if html:
        from .page import is_page, write_page

        html = replaceable(html, (".html", ".htm"), is_page)
    contents = Contents(store)
    if verify:
        from ..store.verify import find_damage

        contents = Contents(store, leave_out=find_damage(contents))
    survey = Survey(contents, [Contents(against)] if against else [], thorough=verify)
    summary = summarise(survey) | {"verified": verify}
    chosen = _indices(survey, ids)
    if chosen:
        from .views import details

        summary["details"] = [
            details(contents, survey.rows[index]) | record
            for index, record in zip(chosen, survey.describe(chosen), strict=True)
        ]
    if png:
        write_sheet(survey, chosen, Path(png))
    if html:
        write_page(survey, summary, chosen, Path(html))
    return summary


def _indices(survey: Survey, ids: Sequence[str]) -> list[int]:
    places = {row.id: index for index, row in enumerate(survey.rows)} if ids else {}
    for sample_id in ids:
        if sample_id in places:
            continue
        if any(row.id == sample_id for row in survey.contents.catalog.samples):
            cause = survey.contents.failures.get(sample_id, "it is still pending")
            raise FumoError(f"{sample_id} has no priors: {cause}.")
        similar = [one for one in places if sample_id in one] or difflib.get_close_matches(sample_id, places, 1)
        hint = f" Did you mean {similar[0]!r}?" if similar else ""
        raise FumoError(f"No sample has the id {sample_id!r}.{hint}")
    return [places[sample_id] for sample_id in ids]
