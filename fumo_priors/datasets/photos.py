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


def list_photos(sources: Source | Sequence[Source], skip: Path, clean: bool) -> tuple[list[Photo], dict[str, str]]:
    """The mixed images, or with `clean` the targets that training may see, and the causes of failures by id."""
    listings = read_sources(sources, "training" if clean else "removal", skip=skip)
    for listing in listings:
        listing.entries = [
            Entry(one.id, one.target or one.mixed, problem=one.problem) if clean else Entry(one.id, one.mixed)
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
    paths = (entry.mixed for listing in listings for entry in listing.entries)
    photos = [Photo(name, path, row.mixed, row.shape) for (name, row), path in zip(rows, paths, strict=True)]
    return photos, {name: row.problem for name, row in rows if row.problem} | unread_in(listings)
