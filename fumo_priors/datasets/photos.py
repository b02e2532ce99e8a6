"""The single photos of some sources, for jobs that make no store."""

import posixpath
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..settings import Shape
from ..store.catalog import distinct_prefixes
from .manifest import Entry
from .scan import scan
from .sources import Source, read_sources, unread_in


class Photo(NamedTuple):
    id: str  # Distinct across the sources.
    path: str
    hash: str  # Empty if it has failed.
    shape: Shape
    extra: tuple[tuple[str, str, str], ...] = ()  # The name, the path and the hash of each map that was asked for.


def list_photos(
    sources: Source | Sequence[Source], skip: Path, clean: bool, extra: Sequence[str] = ()
) -> tuple[list[Photo], dict[str, str]]:
    """The mixed images, or with `clean` the targets that training may see, and the causes of failures by id."""
    listings = read_sources(sources, "training" if clean else "removal", skip=skip)
    for listing in listings:
        listing.entries = [
            Entry(one.id, one.target or one.mixed, problem=one.problem) if clean else _with_extra(one, extra)
            for one in listing.entries
        ]
        # Results are named after ids, and must give no path away.
        if absolute := [one for one in listing.entries if one.id.startswith("/") and one.id.count("/") > 1]:
            shared = posixpath.commonpath([posixpath.dirname(one.id) for one in absolute])
            for one in absolute:
                one.id = posixpath.relpath(one.id, shared)
    listed = scan(listings, {}, with_priors=False)[0]
    prefixes = distinct_prefixes({origin: [row.id for row in rows] for origin, rows in listed.items()}, {}, listed)
    rows = [(prefixes[origin] + row.id, row) for origin, some in listed.items() for row in some]
    photos = []
    for (name, row), entry in zip(rows, (one for listing in listings for one in listing.entries), strict=True):
        own = tuple((one, (entry.extra or {})[one], content) for one, content in row.extra)
        photos.append(Photo(name, entry.mixed, row.mixed, row.shape, own))
    return photos, {name: row.problem for name, row in rows if row.problem} | unread_in(listings)


def _with_extra(entry: Entry, names: Sequence[str]) -> Entry:
    if lacking := [name for name in names if name not in (entry.extra or {})]:
        why = f"the model reads the extra map {lacking[0]!r}; name the photo in a manifest line that has it"
        return Entry(entry.id, entry.mixed, problem=why)
    return Entry(
        entry.id, entry.mixed, extra={name: path for name, path in (entry.extra or {}).items() if name in names}
    )
