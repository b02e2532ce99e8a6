"""`precompute`: from sources to a store, scoring and mapping only what is not there yet."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from .errors import FumoError
from .files import sole_writer
from .manifest import Listing
from .maps import require_guided_filter
from .progress import log
from .scan import scan
from .scorers.choice import default_model
from .scorers.identity import head_file, identify
from .settings import (
    BRIGHTNESS,
    IMPORTED,
    LIGHT,
    Backend,
    Layer,
    ScorerIdentity,
    Settings,
    combine,
    option_tables,
    read_config,
)
from .sources import Source, read_sources
from .stages import PrecomputeResult, Stages
from .store.contents import read_files
from .store.location import store_path
from .store.records import Root
from .store.writer import Registered, Writer, existing_root, has_results
from .weights import keep_head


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
    config: str | Path | Layer | None = None,
    import_priors: bool = False,
    verify: bool = False,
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
    path = store_path(store)
    share = _parse_shard(shard)
    tables = read_config(config)
    options = option_tables(size, server, backend=backend, workers=workers, scheduler=scheduler)
    options["scorer"] = {"model": IMPORTED if import_priors else model and str(model)}
    root = existing_root(path)
    root = root if root and has_results(path) else None  # Until then, a mistyped model binds nobody.
    recorded = msgspec.to_builtins({"scorer": root.scorer.settings, "maps": root.maps}) if root else {}
    settings = combine(Settings, recorded, tables, options)
    listings = read_sources(sources)
    for listing in listings:
        _leave_out_real_test(listing)

    named = bool(model or import_priors or "model" in tables.get("scorer", {}))
    identity, head = _choose_scorer(settings, root, named, sum(len(listing.entries) for listing in listings))
    if identity.family != IMPORTED and any(entry.prior for listing in listings for entry in listing.entries):
        log.info("The manifest names .npy priors. They are not used; --import-priors takes them.")
    return fill_store(path, listings, identity, head, settings, only=only, share=share, verify=verify)


def fill_store(
    path: Path,
    listings: list[Listing],
    identity: ScorerIdentity,
    head: Path | None,
    settings: Settings,
    *,
    only: str | None = None,
    share: tuple[int, int] = (0, 1),
    verify: bool = False,
) -> PrecomputeResult:
    """`precompute` once everything is decided. `head` is a light scorer's file, for the store to keep."""
    require_guided_filter()
    writer = Writer(path, "{}-of-{}".format(*share), identity, settings.maps)
    with sole_writer(path, writer.name):
        stages = _plan(writer, listings, settings, share, verify)
        if head:
            keep_head(head, path)
        try:
            return stages.run(only)
        except FumoError:
            writer.withdraw_unused_settings()
            raise


def _plan(writer: Writer, listings: list[Listing], settings: Settings, share: tuple[int, int], verify: bool) -> Stages:
    """The only time when every sample is in memory. Empties each listing."""
    known = read_files(writer.path)
    listed, files = scan(listings, known, with_priors=writer.root.scorer.family == IMPORTED)
    files_are_known = files.items() <= known.items()
    for listing in listings:
        listing.entries.clear()
    del known
    samples, others = writer.register(listed, files, files_are_known)
    index, shards = share
    ours = [sample for sample in samples if int(sample.mixed or "0", 16) % shards == index]
    paths = {file.hash: path for path, file in files.items()}
    del listed, files
    return Stages(writer, writer.repair(verify), settings, Registered(ours, others), paths)


def _choose_scorer(
    settings: Settings, root: Root | None, named: bool, photos: int
) -> tuple[ScorerIdentity, Path | None]:
    if root and not named and root.scorer.family == LIGHT and settings.scorer == root.scorer.settings:
        return root.scorer, None  # Its own copy of the head, whatever has become of the original.
    scorer = settings.scorer if root or named else replace(settings.scorer, model=default_model(settings, photos))
    identity = identify(scorer, root.scorer if root else None, served=bool(settings.server.urls))
    if identity.family in (LIGHT, BRIGHTNESS, IMPORTED) and (settings.server.urls or settings.run.backend != "auto"):
        raise FumoError(f"--server and --backend are for vision-language models, which {scorer.model} is not.")
    return identity, head_file(identity.settings.model) if identity.family == LIGHT else None


def _parse_shard(shard: str | None) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", shard or "0/1")
    if not match or not 0 <= int(match[1]) <= int(match[2]) > 0:
        raise FumoError(f"--shard takes I/N with I from 0 to N−1 (or from 1 to N), not {shard!r}.")
    return int(match[1]) % int(match[2]), int(match[2])


def _leave_out_real_test(listing: Listing) -> None:
    if test := {entry.id for entry in listing.real_test}:
        listing.entries = [entry for entry in listing.entries if entry.id not in test]
        log.warning(
            f"{listing.origin} holds the Real dataset. Leaving out its {len(test)} published test pairs; "
            "`fumo manifest` lists them apart, or with the rest if given --no-split-real."
        )
