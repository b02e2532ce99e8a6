"""`prune_store`: freeing what a store no longer lists or uses."""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from filelock import Timeout

from ..errors import FumoError
from ..runtime.files import PARTIAL_PREFIX, is_remote, lock_of, sole_writer
from ..runtime.progress import counted, progress_bar
from .arrays import read_evidence, read_stored, write_evidence, write_images
from .contents import Contents
from .location import bytes_below, remove_folder, subfolders
from .records import RECORD_FILE, EvidenceIndex, Kind, Marker, read_record
from .shelf import Stack
from .snapshot import Snapshot, is_committed
from .writer import open_folders

_WRITER = "prune"


@dataclass
class PruneResult:
    """In bytes. Where a part is only partly unused, a dry run estimates its share."""

    old_maps: int  # From other settings.
    unlisted: int  # The images and maps of samples that have left the list.
    evidence: int

    @property
    def freed(self) -> int:
        return self.old_maps + self.unlisted + self.evidence


class Unused:
    """What nothing on a store's list needs under its current settings, evidence aside."""

    def __init__(self, contents: Contents) -> None:
        current = contents.current_folders
        others = (folder for kind in ("maps", *get_args(Kind)) for folder in subfolders(contents.path / kind))
        self.folders = {one: bytes_below(one) for one in others if one not in current and is_committed(one)}
        rows = [*contents.catalog.samples, *contents.catalog.repeats]
        wanted: dict[Kind, set[str]] = {
            "lowpass": (photos := {row.mixed for row in rows}),
            "images": photos | {row.target for row in rows} | {row.reflection for row in rows},
            "intensity": {row.key for row in rows},
            "extra": {row.extra_key(content) for row in rows for _, content in row.extra},
        }
        kept: dict[Path, list[tuple[Stack, list[int]]]] = defaultdict(list)
        wasteful: dict[Path, int] = defaultdict(int)
        is_lean = all(shelf.holds_only(wanted[kind]) for kind, shelf in contents.shelves.items())
        for kind, shelf in () if is_lean else contents.shelves.items():
            for number, stack in enumerate(shelf.stacks):
                kept[stack.part].append((stack, places := shelf.counting(number, wanted[kind])))
                if len(places) < len(stack.index.keys):
                    wasteful[stack.part] += round(stack.bytes * (1 - len(places) / len(stack.index.keys)))
        self.parts = {part: kept[part] for part in wasteful}  # With the places of what must be kept of each.
        self.in_parts = sum(wasteful.values())
        self.bytes = self.in_parts + sum(self.folders.values())


def prune_store(store: str | Path, *, dry_run: bool = False, evidence: bool = False) -> PruneResult:
    """Free the maps of other settings, and the images and maps of samples that the store no longer lists.

    `evidence` also frees the scorer's answers for unlisted photos, which only scoring can bring back. What is kept of
    a part is committed anew before the part goes, so a kill at any moment loses nothing.
    """
    path = Snapshot(store).path
    with ExitStack() as held:
        if not dry_run:
            held.enter_context(sole_writer(path, _WRITER))
            held.enter_context(lock_of(path, "records"))  # A job that starts now waits for this.
            _refuse_beside_a_job(path)
        contents = Contents(store)
        unused = Unused(contents)
        _require_whole(contents)
        stale = _stale_evidence(contents) if evidence else {}
        if dry_run:
            return PruneResult(sum(unused.folders.values()), unused.in_parts, sum(size for _, size in stale.values()))
        for folder in unused.folders:
            for part in subfolders(folder):
                _remove(part)
            remove_folder(folder)
        for folder in contents.current_folders:  # What a killed prune has left.
            for part in subfolders(folder):
                if not is_committed(part) and (not is_remote(path) or part.name.endswith(_WRITER)):
                    remove_folder(part)
        if any(places for stacks in unused.parts.values() for _, places in stacks):
            open_folders(contents)
        sizes = [bytes_below(path)]
        for part, stacks in progress_bar("Pruning", len(unused.parts), "part", unused.parts.items()):
            _keep_only(contents, part, stacks)
        sizes.append(bytes_below(path))
        for part, (photos, _) in stale.items():
            if photos:
                write_evidence(part.parent, _WRITER, {one: read_evidence(contents.evidence[one]) for one in photos})
            _remove(part)
        return PruneResult(sum(unused.folders.values()), sizes[0] - sizes[1], sizes[1] - bytes_below(path))


def _refuse_beside_a_job(path: Path) -> None:
    locks = [] if is_remote(path) else path.glob(f"{PARTIAL_PREFIX}*-of-*.lock")
    for name in {"0-of-1", *(lock.stem.removeprefix(PARTIAL_PREFIX) for lock in locks)}:
        try:
            with lock_of(path, name).acquire(blocking=False):
                pass
        except Timeout:
            raise FumoError(f"`fumo precompute` is writing to {path}. Prune it when that has ended.") from None


def _require_whole(contents: Contents) -> None:
    """Until then, the old maps may be the only whole ones."""
    contents.require_undamaged()
    if pending := contents.pending:
        raise FumoError(f"{contents.path} has {counted(pending, 'pending sample')}. Finish `fumo precompute` first.")


def _keep_only(contents: Contents, part: Path, stacks: list[tuple[Stack, list[int]]]) -> None:
    for stack, places in stacks:
        if places:
            images = {stack.index.keys[place]: read_stored(stack.stored(place)) for place in places}
            statistics = [stack.index.statistics[place] for place in places if stack.index.statistics]
            write_images(contents.folders[stack.kind], _WRITER, images, statistics)
    _remove(part)


def _stale_evidence(contents: Contents) -> dict[Path, tuple[list[str], int]]:
    """For each part with evidence that does not count, the photos to keep and about how many bytes go."""
    listed, stale = {row.mixed for row in (*contents.catalog.samples, *contents.catalog.repeats)}, {}
    for part in contents.evidence_parts:
        marker = read_record(part, Marker[EvidenceIndex])
        photos = [row.mixed for row in marker.index.rows] if marker else []
        kept = [one for one in photos if one in listed and contents.evidence[one].part == str(part)]
        if len(kept) < len(photos):
            stale[part] = kept, round(bytes_below(part) * (1 - len(kept) / len(photos)))
    return stale


def _remove(part: Path) -> None:
    """Its marker first, so that what a kill leaves is unfinished and not damaged."""
    (part / RECORD_FILE).unlink(missing_ok=True)
    remove_folder(part)
