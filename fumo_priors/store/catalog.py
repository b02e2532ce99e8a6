"""Bringing a store's list of samples up to date with the sources of one run."""

import os
from collections import Counter
from pathlib import PurePath

from msgspec.structs import replace

from ..layouts import IMAGE_SUFFIXES
from .records import Catalog, SampleRow, SourceRow


def merge(old: Catalog, listed: dict[str, list[SampleRow]]) -> tuple[Catalog, list[SampleRow], int]:
    """The new catalog, this run's samples as they stand in it, and how many samples left it.

    `listed` has each source's samples by its origin. A source replaces its own earlier samples, and those of
    the same dataset under another path. Other sources keep their samples and their ids.
    """
    prefixes = {source.origin: source.prefix for source in old.sources}
    samples: dict[str, dict[str, SampleRow]] = {origin: {} for origin in prefixes}
    for sample in old.samples:
        source = old.sources[sample.source]
        samples[source.origin][sample.id.removeprefix(source.prefix)] = sample

    dropped = 0
    for origin, rows in listed.items():
        fresh = {row.id: row for row in rows}
        dropped += len(samples.get(origin, {}).keys() - fresh.keys())
        for other, theirs in samples.items():
            if other not in listed and (unchanged := _unchanged(fresh, theirs)):
                rest = {name: row for name, row in theirs.items() if name not in fresh}
                # A split or a moved copy stands for the whole dataset; one photo, or a slight overlap, does not.
                replaces = not origin.lower().endswith(IMAGE_SUFFIXES) and 2 * unchanged > min(len(fresh), len(theirs))
                samples[other] = {} if replaces else rest
                dropped += len(rest) * replaces
                prefixes.setdefault(origin, prefixes[other])
        samples[origin] = fresh

    samples = {origin: rows for origin, rows in samples.items() if rows}
    for attempt in range(len(samples) + 1):
        ids = Counter(prefixes.get(origin, "") + name for origin, rows in samples.items() for name in rows)
        colliding = [o for o in listed if any(ids[prefixes.get(o, "") + name] > 1 for name in samples[o])]
        # A source that is already in the store gives up its ids only if no new one can make way.
        for origin in [origin for origin in colliding if origin not in prefixes] or colliding:
            prefixes[origin] = _distinct_name(origin, list(samples)) + ("/" if attempt < 2 else f"-{attempt}/")
        if not colliding:
            break

    catalog = Catalog([SourceRow(origin, prefixes.get(origin, "")) for origin in samples])
    for number, source in enumerate(catalog.sources):
        for name, row in samples[source.origin].items():
            final_id = source.prefix + name
            stays = (row.id, row.source) == (final_id, number)
            catalog.samples.append(row if stays else replace(row, id=final_id, source=number))
    return catalog, [row for row in catalog.samples if catalog.sources[row.source].origin in listed], dropped


def _unchanged(ours: dict[str, SampleRow], theirs: dict[str, SampleRow]) -> int:
    """How many samples have the same name and photo in both, or 0 if the names mostly stand for other photos."""
    shared = [name for name in ours.keys() & theirs.keys() if ours[name].mixed and theirs[name].mixed]
    unchanged = sum(ours[name].mixed == theirs[name].mixed for name in shared)
    return unchanged if 2 * unchanged >= len(shared) else 0


def _distinct_name(origin: str, origins: list[str]) -> str:
    """The source's last folder name, or as much more of its path as tells it from the others."""
    path = PurePath(origin)
    namesakes = [other for other in origins if PurePath(other).name == path.name]
    return path.relative_to(os.path.commonpath(namesakes)).as_posix() if len(namesakes) > 1 else path.name
