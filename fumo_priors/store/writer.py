"""Opening a store for a job: creating it, locking it, listing samples in it and clearing broken parts."""

import time
from contextlib import suppress
from pathlib import Path
from typing import get_args

from filelock import Timeout

from ..errors import FumoError
from ..runtime.files import is_remote, is_vacant, lock_of, write_whole
from ..runtime.progress import counted, first_few, log
from ..settings import MapSettings, ScorerIdentity
from .catalog import OnSharing, merge, samples_of
from .contents import read_files
from .location import move_folder, remove_folder, subfolders
from .records import RECORD_FILE, Catalog, FileRow, Kind, Root, SampleRow, read_record, write_record
from .snapshot import Coverage, Snapshot, is_committed
from .verify import find_damage

RESULT_FOLDERS = ("evidence", "maps", *get_args(Kind))


def existing_root(path: Path) -> Root | None:
    """The store's record, or None where one can be created. Anything else at `path` is refused."""
    if is_vacant(path):
        return None
    if not (root := read_record(path, Root)):
        raise FumoError(f"{path} exists and is not a fumo store. Name a new or an empty folder.")
    return root


def has_results(path: Path) -> bool:
    folders = (folder for kind in RESULT_FOLDERS for folder in subfolders(path / kind))
    return any(is_committed(part) for folder in folders for part in subfolders(folder))


def open_folders(snapshot: Snapshot) -> None:
    """Before any array is written. From then on, a fumo that reads only an older format refuses the store."""
    for folder in snapshot.folders.values():
        if not is_committed(folder) and read_record(snapshot.path, Root) == snapshot.root:
            write_record(snapshot.path, snapshot.root)
        _make_groups(folder, None)


def _make_groups(folder: Path, record: Root | None) -> None:
    if not is_committed(folder):
        write_record(folder.parent)
        write_record(folder, record)


class Writer:
    """One job's hold on a store. Jobs with different names can write at the same time."""

    def __init__(self, path: Path, name: str, scorer: ScorerIdentity, maps: MapSettings) -> None:
        self.path = path
        self.name = name
        self._earlier_root: Root | None = None
        self.root = Root.of(scorer, maps)

    def register(
        self, listed: dict[str, list[SampleRow]], files: dict[str, FileRow], files_are_known: bool, sharing: OnSharing
    ) -> list[SampleRow]:
        """Record the settings and the sources' samples. Gives those samples as the store lists them."""
        with lock_of(self.path, "records"):
            old = read_record(self.path / "catalog", Catalog) or Catalog()
            catalog = merge(old, listed, sharing)  # First, so that a refusal changes nothing.
            self._earlier_root = read_record(self.path, Root)
            if self._earlier_root != self.root:
                write_record(self.path, self.root)
            _make_groups(self.path / "evidence" / self.root.scorer_fingerprint, self.root)
            if catalog != old:
                write_record(self.path / "catalog", catalog)
                _say_what_changed(old, catalog)
            if catalog != old or not files_are_known:
                self._record_files(files, catalog)
        return samples_of(catalog, listed)

    def withdraw_unused_settings(self) -> None:
        """After a refusal, go back to the maps that the store had, unless some have been made with the new settings."""
        earlier = self._earlier_root
        same_scorer = earlier and earlier.scorer_fingerprint == self.root.scorer_fingerprint
        if earlier and same_scorer and earlier != self.root:
            new = set(self.root.folders().values()) - set(earlier.folders().values())
            if not any(is_committed(part) for name in new for part in subfolders(self.path / name)):
                write_record(self.path, earlier)

    def coverage(self) -> Coverage:
        return Coverage(self.path, self.root)

    def repair(self, verify: bool) -> Coverage:
        """Remove unfinished parts and move damaged ones aside, so that their work is pending again."""
        found = self.coverage()
        sound = {*found.evidence_parts, *found.map_parts}
        for part in (part for folder in found.current_folders for part in subfolders(folder)):
            if part not in sound and not is_committed(part):
                self._remove_if_abandoned(part)
        damage = found.damage | find_damage(found, None if verify else found.touched)
        for marker in (part / RECORD_FILE for part in found.touched if part not in damage):
            write_whole(marker, marker.read_bytes(), durable=True)  # A copied store is then read back only once.
        if not damage:
            return found
        log.warning(
            f"Redoing {counted(len(damage), 'damaged part')}. What is left of each goes to {self.path / 'damaged'}, "
            f"which you can delete:\n{first_few(list(damage.values()))}"
        )
        for part in damage:
            move_folder(part, self.path / "damaged" / part.parent.parent.name / f"{part.name}-{time.time_ns():x}")
        return self.coverage()

    def record_failures(self, causes: dict[str, str]) -> None:
        """Replace this job's causes, which go by `failure_key`."""
        folder = self.path / "failures" / self.name
        if causes != (read_record(folder, dict[str, str]) or {}):
            write_record(folder.parent)
            write_record(folder, causes)

    def _record_files(self, files: dict[str, FileRow], catalog: Catalog) -> None:
        """`files`, and those recorded earlier that the catalog still needs."""
        others = {path: file for path, file in read_files(self.path).items() if path not in files}
        if others:
            in_use = {key for row in (*catalog.samples, *catalog.repeats) for key in row.files}
            files = {path: file for path, file in others.items() if file.hash in in_use} | files
        write_record(self.path / "files", files)

    def _remove_if_abandoned(self, part: Path) -> None:
        began, *_, writer = part.name.split("_")
        if is_remote(part):  # No lock shows whether its writer lives, but none takes a day over a part.
            if began < f"{time.time_ns() - 86_400 * 10**9:x}":
                remove_folder(part)
        elif writer == self.name:
            remove_folder(part)
        else:
            with suppress(Timeout), lock_of(self.path, writer).acquire(blocking=False):
                if not is_committed(part):
                    remove_folder(part)


def _say_what_changed(old: Catalog, new: Catalog) -> None:
    if gone := old.samples and {row.mixed for row in old.samples} - {row.mixed for row in new.samples} - {""}:
        log.warning(
            f"{counted(len(gone), 'photo')} left the store's list. Their priors stay cached, in case they come back."
        )
    if len(new.repeats) > len(old.repeats):
        log.info(f"{counted(len(new.repeats), 'sample')} only repeat others, and each is listed once.")
