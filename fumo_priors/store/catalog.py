"""The rule for sources: how one command's sources change a store's list of samples."""

import os
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from pathlib import PurePath
from typing import Literal

from msgspec.structs import replace

from ..errors import FumoError
from ..runtime.progress import counted, first_few
from .records import Catalog, SampleRow, SourceRow

OnSharing = Literal["refuse", "add", "replace"]
Members = dict[str, SampleRow]  # One source's samples, by their ids within it.


def merge(old: Catalog, listed: dict[str, list[SampleRow]], on_sharing: OnSharing) -> Catalog:
    """The catalog after a command whose sources hold `listed`, by their origins. Only contents are compared."""
    prefixes = {source.origin: source.prefix for source in old.sources}
    members: dict[str, Members] = {origin: {} for origin in prefixes}
    for row in (*old.samples, *old.repeats):
        source = old.sources[row.source]
        members[source.origin][row.id.removeprefix(source.prefix)] = row

    newcomers = [origin for origin in listed if origin not in members]
    unnamed = {origin: rows for origin, rows in members.items() if origin not in listed}
    moved = _moves({origin: listed[origin] for origin in newcomers}, unnamed)
    unnamed = {origin: rows for origin, rows in unnamed.items() if origin not in moved}
    if on_sharing != "replace":
        _refuse_losing_targets(listed, members)
    if on_sharing == "refuse":
        _refuse_sharing({origin: listed[origin] for origin in newcomers if origin not in moved.values()}, unnamed)

    kept = [moved.get(origin, origin) for origin in members if on_sharing != "replace" or origin not in unnamed]
    members = {
        origin: {row.id: row for row in listed[origin]} if origin in listed else members[origin]
        for origin in dict.fromkeys([*kept, *listed])
    }
    prefixes = {moved.get(origin, origin): prefix for origin, prefix in prefixes.items()}
    # A sample that is listed keeps its place, whatever copies of it arrive.
    places = ((old.sources[row.source], row.id) for row in old.samples)
    seniors = [(moved.get(one.origin, one.origin), name.removeprefix(one.prefix)) for one, name in places]
    firsts = _first_listings(members, seniors)
    if on_sharing != "replace" and len({row.pair for row in old.samples}) < len(old.samples):
        # Runs have recorded such a list, so copies that one source already has on it stay until --replace.
        still = [(origin, name, row.pair) for (origin, name), row in zip(seniors, old.samples, strict=True)]
        still = [one for one in still if (now := members[one[0]].get(one[1])) and now.pair == one[2]]
        holders = {(origin, pair) for origin, name, pair in still if name in firsts[origin]}
        for origin, name, pair in still:
            firsts[origin] |= {name} if (origin, pair) in holders else set()
    prefixes = distinct_prefixes(firsts, prefixes, listed)

    catalog = Catalog([SourceRow(origin, prefixes[origin]) for origin in members])
    for number, source in enumerate(catalog.sources):
        for name, row in members[source.origin].items():
            if (row.id, row.source) != (source.prefix + name, number):
                row = replace(row, id=source.prefix + name, source=number)
            (catalog.samples if name in firsts[source.origin] else catalog.repeats).append(row)
    return catalog


def samples_of(catalog: Catalog, origins: Collection[str]) -> list[SampleRow]:
    """The listed samples that these sources hold, some perhaps under the name of another source that has them."""
    ours = {number for number, source in enumerate(catalog.sources) if source.origin in origins}
    repeated = {_held(row) for row in catalog.repeats if row.source in ours}
    return [row for row in catalog.samples if row.source in ours or (repeated and _held(row) in repeated)]


def _held(row: SampleRow) -> Hashable:
    return row.pair, row.reflection, row.prior, row.extra


def distinct_prefixes(
    names: Mapping[str, Collection[str]], earlier: dict[str, str], movable: Collection[str]
) -> dict[str, str]:
    """For each source, what to put before its names so that no two ids are equal. Only `movable` ones change."""
    prefixes = {origin: earlier[origin] for origin in names if origin in earlier}
    for attempt in range(len(names) + 1):
        ids = Counter(prefixes.get(origin, "") + name for origin, some in names.items() for name in some)
        colliding = [o for o in names if any(ids[prefixes.get(o, "") + name] > 1 for name in names[o])]
        colliding = [origin for origin in colliding if origin in movable] or colliding
        # A source that is already in the store gives up its ids only if no new one can make way.
        for origin in [origin for origin in colliding if origin not in earlier] or colliding:
            prefixes[origin] = _distinct_name(origin, list(names)) + ("/" if attempt < 2 else f"-{attempt}/")
        if not colliding:
            break
    return {origin: prefixes.get(origin, "") for origin in names}


def _pairs(rows: Iterable[SampleRow]) -> frozenset[tuple[str, str]]:
    return frozenset(row.pair for row in rows if not row.problem)


def _moves(newcomers: dict[str, list[SampleRow]], unnamed: dict[str, Members]) -> dict[str, str]:
    """The new origin, by the old one, of each source whose very samples have come under another path."""
    if not (newcomers and unnamed):
        return {}
    arrived = {_pairs(rows): origin for origin, rows in reversed(newcomers.items())}
    found = ((origin, _pairs(rows.values())) for origin, rows in unnamed.items())
    return {origin: arrived[pairs] for origin, pairs in found if pairs and pairs in arrived}


def _refuse_losing_targets(listed: dict[str, list[SampleRow]], members: dict[str, Members]) -> None:
    for origin in listed.keys() & members.keys():
        if not any(row.target for row in listed[origin]):
            paired = {row.mixed for row in members[origin].values() if row.target}
            if count := sum(row.mixed in paired for row in listed[origin]):
                raise FumoError(
                    f"The store lists {counted(count, 'photo')} of {origin} with targets, and this command gives them "
                    "none. Name their targets as before, or give --replace to list them without."
                )


def _refuse_sharing(newcomers: dict[str, list[SampleRow]], unnamed: dict[str, Members]) -> None:
    if not (newcomers and unnamed):
        return
    holders: dict[str, list[str]] = {}
    for origin, rows in unnamed.items():
        for photo in {row.mixed for row in rows.values()} - {""}:
            holders.setdefault(photo, []).append(origin)
    lines = [
        f"{origin} ({counted(len(rows), 'sample')}) shares {counted(count, 'photo')} with "
        f"{other} ({counted(len(unnamed[other]), 'sample')})"
        for origin, rows in newcomers.items()
        for other, count in Counter(o for photo in {row.mixed for row in rows} for o in holders.get(photo, [])).items()
    ]
    if lines:
        raise FumoError(
            f"The store already lists some of these photos, from a source that this command does not name:\n"
            f"{first_few(lines)}\n"
            "Give --replace to list exactly this command's sources, as for a split or a cleaned manifest, or --add "
            "to keep both. Neither scores a photo again."
        )


def _first_listings(members: dict[str, Members], seniors: list[tuple[str, str]]) -> dict[str, set[str]]:
    """Each source's names that go on the list: a pair once in all, and a lone photo from one source only."""
    firsts: dict[str, set[str]] = {origin: set() for origin in members}
    holders: dict[Hashable, Hashable] = {}
    everyone = ((origin, name) for origin, rows in members.items() for name in rows)
    for places in (seniors, everyone):
        for origin, name in places:
            if row := members.get(origin, {}).get(name):
                holder = (origin, name) if row.target else origin
                if row.problem or holders.setdefault(row.pair, holder) == holder:
                    firsts[origin].add(name)
    return firsts


def source_names(catalog: Catalog) -> list[str]:
    """Short, and all different."""
    namesakes: dict[str, list[str]] = {}
    for source in catalog.sources:
        namesakes.setdefault(PurePath(source.origin).name, []).append(source.origin)
    return [_distinct_name(one.origin, namesakes[PurePath(one.origin).name]) for one in catalog.sources]


def _distinct_name(origin: str, origins: list[str]) -> str:
    """The source's last folder name, or as much more of its path as tells it from the others."""
    path = PurePath(origin)
    namesakes = [other for other in origins if PurePath(other).name == path.name]
    return path.relative_to(os.path.commonpath(namesakes)).as_posix() if len(namesakes) > 1 else path.name
