"""`precompute`: from sources to a store, scoring and mapping only what is not there yet."""

import heapq
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec

from ..datasets.manifest import Listing
from ..datasets.scan import scan
from ..datasets.sources import Source, read_sources, unread_in
from ..errors import FumoError
from ..priors.intensity import require_guided_filter
from ..runtime.files import sole_writer
from ..runtime.progress import log
from ..runtime.weights import keep_head
from ..scorers.choice import default_model
from ..scorers.registry import identify, idle_settings, kind_of
from ..settings import (
    IMPORTED,
    NEW_STORE,
    Backend,
    Settings,
    Tables,
    announce,
    changed,
    combine,
    fingerprint,
    option_tables,
    read_config,
    refuse_idle,
)
from ..store.catalog import OnSharing, samples_of
from ..store.contents import read_files
from ..store.location import store_path
from ..store.records import Catalog, read_record
from ..store.writer import Writer, existing_root, has_results
from .coordinator import PrecomputeResult, Stages

Share = tuple[int, int]  # The index of a shard, and how many there are.


def precompute(
    sources: Source | Sequence[Source],
    store: str | Path,
    *,
    model: str | Path | None = None,
    backend: Backend | None = None,
    server: str | Sequence[str] | None = None,
    size: int | str | None = None,
    only: Literal["scores", "maps"] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    shard: str | None = None,
    config: str | Path | Tables | None = None,
    import_priors: bool = False,
    verify: bool = False,
    add: bool = False,
    replace: bool = False,
    limit: int | None = None,
) -> PrecomputeResult:
    """Create `store`, or continue it, with the priors of every photo in `sources`.

    The arguments are the command's options (docs/precompute.md). They override `config`, a TOML file or a
    dict of its tables, which overrides the settings that the store already has. Samples that fail are in the
    result; a job that cannot start or go on raises `FumoError`.
    """
    if only not in (None, "scores", "maps"):
        raise FumoError(f"--only takes scores or maps, not {only!r}.")
    if import_priors and model:
        raise FumoError("--import-priors takes the place of a model, so leave out --model.")
    if add and replace:
        raise FumoError("--add and --replace exclude each other.")
    path = store_path(store)
    share = _parse_shard(shard)
    tables = read_config(config)
    options = option_tables(size, server, backend=backend, workers=workers, scheduler=scheduler)
    options["scorer"] = {"model": IMPORTED if import_priors else model and str(model)}
    root = existing_root(path)
    root = root if root and has_results(path) else None  # Until then, a mistyped model binds nobody.
    recorded = msgspec.to_builtins({"scorer": root.scorer.settings, "maps": root.maps}) if root else {}
    settings = combine(Settings, recorded, tables, options)
    listings = read_sources(sources, "training")
    if limit is not None:
        _take_sample(listings, limit, None if replace or not root else read_record(path / "catalog", Catalog))

    named = bool(model or import_priors or "model" in tables.get("scorer", {}))
    scorer = settings.scorer
    if not (root or named):
        photos = sum(len(listing.entries) for listing in listings)
        scorer = msgspec.structs.replace(scorer, model=default_model(settings, photos))
    identity = identify(scorer, root.scorer if root else None, bool(settings.server.urls), named)
    kind = kind_of(identity)
    idle = idle_settings(identity, settings)
    refuse_idle(changed(settings, combine(Settings, recorded)), idle)
    unusual = changed(settings, combine(Settings, {"scorer": NEW_STORE}))
    silent = (*idle, "scorer.model", "scorer.revision")
    announce({key: value for key, value in unusual.items() if key not in silent and value is not None})
    if kind.load and any(entry.prior for listing in listings for entry in listing.entries):
        log.info("The manifest names .npy priors. They are not used; --import-priors takes them.")

    require_guided_filter()
    writer = Writer(path, "{}-of-{}".format(*share), identity, settings.maps)
    with sole_writer(path, writer.name):
        stages = _plan(writer, listings, settings, share, verify, "add" if add else "replace" if replace else "refuse")
        if kind.head and not (root and identity is root.scorer):
            keep_head(kind.head(identity.settings.model), path)
        try:
            result = stages.run(only)
        except FumoError:
            writer.withdraw_unused_settings()
            raise
    result.failures |= unread_in(listings)
    others = result.sources.keys() - {listing.origin for listing in listings}
    if only != "scores" and (behind := [o for o in others if result.sources[o].complete < result.sources[o].samples]):
        log.warning(f"Some samples of the store's other sources are incomplete. Run precompute on {min(behind)} too.")
    return result


def _plan(
    writer: Writer, listings: list[Listing], settings: Settings, share: Share, verify: bool, sharing: OnSharing
) -> Stages:
    """The only time when every sample is in memory. Empties each listing."""
    known = read_files(writer.path)
    listed, files = scan(listings, known, with_priors=not kind_of(writer.root.scorer).load)
    files_are_known = files.items() <= known.items()
    for listing in listings:
        listing.entries.clear()
    del known
    samples = writer.register(listed, files, files_are_known, sharing)
    index, shards = share
    ours = [sample for sample in samples if int(sample.mixed or "0", 16) % shards == index]
    paths = {file.hash: path for path, file in files.items()}
    del listed, files
    return Stages(writer, writer.repair(verify), settings, ours, paths)


def _take_sample(listings: list[Listing], limit: int, catalog: Catalog | None) -> None:
    """By their names alone, so that no other file is read, and so that a larger sample holds a smaller one."""
    if limit < 1:
        raise FumoError(f"--limit must be at least 1, not {limit}.")
    entries = [entry for listing in listings for entry in listing.entries]
    chosen = set(map(id, heapq.nsmallest(limit, entries, lambda one: (bool(one.problem), fingerprint(one.id)))))
    if len(chosen) == len(entries):
        return
    if catalog and (listed := len(samples_of(catalog, {one.origin for one in listings}))) > limit:
        raise FumoError(
            f"The store lists {listed:,} samples of these sources, and --limit {limit} would take some off its list. "
            "Name another store, or give --replace."
        )
    for listing in listings:
        listing.entries = [entry for entry in listing.entries if id(entry) in chosen]
    log.info(f"Taking a seeded sample of {limit:,} of the {len(entries):,} photos. Leave out --limit to add the rest.")


def _parse_shard(shard: str | None) -> Share:
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", shard or "0/1")
    if not match or not 0 <= int(match[1]) <= int(match[2]) > 0:
        raise FumoError(
            f"--shard takes I/N with I from 0 to N−1 (or from 1 to N) and N under a million, not {shard!r}."
        )
    return int(match[1]) % int(match[2]), int(match[2])
