"""Opening a store for a job: creating it, locking it, listing samples in it and clearing broken parts."""

import time
from contextlib import suppress
from pathlib import Path

from filelock import Timeout

from ..errors import FumoError
from ..files import is_remote, is_vacant, lock_of, write_whole
from ..progress import counted, first_few, log
from ..settings import MapSettings, ScorerIdentity, fingerprint
from .catalog import merge
from .contents import Contents, is_committed, read_files
from .location import remove_folder, subfolders
from .records import RECORD_FILE, Catalog, FileRow, Root, SampleRow, read_record, write_record
from .verify import find_damage


def existing_root(path: Path) -> Root | None:
    """The store's record, or None where one can be created. Anything else at `path` is refused."""
    if is_vacant(path):
        return None
    if not (root := read_record(path, Root)):
        raise FumoError(f"{path} exists and is not a fumo store. Name a new or an empty folder.")
    return root


def has_results(path: Path) -> bool:
    folders = (folder for kind in ("evidence", "maps") for folder in subfolders(path / kind))
    return any(is_committed(part) for folder in folders for part in subfolders(folder))


class Writer:
    """One job's hold on a store. Jobs with different names can write at the same time."""

    def __init__(self, path: Path, name: str, scorer: ScorerIdentity, maps: MapSettings) -> None:
        self.path = path
        self.name = name
        self._earlier_root: Root | None = None
        self.root = Root(scorer, maps, scorer.fingerprint, fingerprint(scorer.fingerprint, maps))

    def register(self, listed: dict[str, list[SampleRow]], files: dict[str, FileRow]) -> list[SampleRow]:
        """Record the settings and the sources' samples. Gives those samples with their final ids."""
        with lock_of(self.path, "records"):
            self._earlier_root = read_record(self.path, Root)
            if self._earlier_root != self.root:
                write_record(self.path, self.root)
            for kind, name in (("evidence", self.root.scorer_fingerprint), ("maps", self.root.maps_fingerprint)):
                if not is_committed(self.path / kind / name):
                    write_record(self.path / kind)
                    write_record(self.path / kind / name, self.root)

            old = read_record(self.path / "catalog", Catalog) or Catalog()
            catalog, samples, dropped = merge(old, listed)
            if catalog != old:
                write_record(self.path / "catalog", catalog)
            known = read_files(self.path)
            in_use = {h for row in catalog.samples for h in (row.mixed, row.target, row.reflection, row.prior)}
            current = {path: file for path, file in (known | files).items() if file.hash in in_use}
            if current != known:
                write_record(self.path / "files", current)
        if dropped:
            log.warning(
                f"{counted(dropped, 'sample')} no longer in the source left the store's list. "
                "Their priors stay cached, in case they come back."
            )
        return samples

    def withdraw_unused_settings(self) -> None:
        """After a refusal, go back to the maps that the store had, unless some have been made with the new settings."""
        earlier = self._earlier_root
        same_scorer = earlier and earlier.scorer_fingerprint == self.root.scorer_fingerprint
        if same_scorer and not any(map(is_committed, subfolders(self.path / "maps" / self.root.maps_fingerprint))):
            write_record(self.path, earlier)

    def repaired_contents(self, verify: bool) -> Contents:
        """The contents once unfinished and damaged parts are gone, so that their work is pending again."""
        contents = Contents(self.path, self.root)
        for part in subfolders(contents.evidence_folder) + subfolders(contents.maps_folder):
            if part not in contents.evidence_parts and part not in contents.map_parts and not is_committed(part):
                self._remove_if_abandoned(part)
        damage = contents.damage | find_damage(contents, None if verify else contents.touched)
        for marker in (part / RECORD_FILE for part in contents.touched if part not in damage):
            write_whole(marker, marker.read_bytes(), durable=True)  # A copied store is then read back only once.
        if not damage:
            return contents
        log.warning(f"Redoing {counted(len(damage), 'damaged part')}:\n{first_few(list(damage.values()))}")
        for part in damage:
            (part / RECORD_FILE).unlink(missing_ok=True)
            remove_folder(part)
        return Contents(self.path, self.root)

    def record_failures(self, causes: dict[str, str]) -> None:
        """Replace this job's causes, which go by `failure_key`."""
        folder = self.path / "failures" / self.name
        if causes != (read_record(folder, dict[str, str]) or {}):
            write_record(folder.parent)
            write_record(folder, causes)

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
