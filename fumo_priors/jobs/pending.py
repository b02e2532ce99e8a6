"""A job's pending samples, in a temporary database, so that a job of days holds none of them in memory."""

import sqlite3
from collections.abc import Iterable, Iterator

import msgspec

from ..errors import FumoError
from ..store.contents import failure_key
from ..store.records import Need, Row, SampleRow
from ..store.snapshot import Coverage


class Pending(Row):
    """One photo's incomplete samples."""

    samples: list[SampleRow]
    paths: dict[str, str]  # Of their files, by their hashes.

    @property
    def distinct(self) -> list[SampleRow]:
        """Copies of a sample share all of its work."""
        return list({failure_key(sample): sample for sample in self.samples}.values())


class Claims:
    """Shares out what the store lacks, so that an array that many samples need is made once."""

    def __init__(self, coverage: Coverage) -> None:
        self._stored, self._photo = coverage.keys, ""
        self._shared: set[Need] = set()
        self._of_photo: set[Need] = set()  # A photo's samples come in a row, so these need not be kept for long.

    def first_to_need(self, sample: SampleRow) -> list[Need]:
        if sample.mixed != self._photo:
            self._photo, self._of_photo = sample.mixed, set()
        new = []
        for need in sample.needs:
            claimed = self._of_photo if need[1].startswith(sample.mixed) else self._shared
            if need not in claimed and need[1] not in self._stored[need[0]]:
                claimed.add(need)
                new.append(need)
        return new


class Backlog:
    """Iterates in the order given, any number of times."""

    def __init__(self, photos: Iterable[Pending]) -> None:
        self._decode = msgspec.msgpack.Decoder(Pending).decode
        self._database = sqlite3.connect("")  # SQLite deletes a file with no name, even after a kill.
        self._database.execute("CREATE TABLE photos (hash TEXT PRIMARY KEY, pending BLOB, taken INTEGER DEFAULT 0)")
        rows = ((photo.samples[0].mixed, msgspec.msgpack.encode(photo)) for photo in photos)
        try:
            self._database.executemany("INSERT INTO photos (hash, pending) VALUES (?, ?)", rows)
        except sqlite3.OperationalError as error:
            raise FumoError(
                f"Cannot keep the list of pending photos in a temporary file: {error}. Set TMPDIR."
            ) from None

    def __iter__(self) -> Iterator[Pending]:
        return (self._decode(blob) for (blob,) in self._database.execute("SELECT pending FROM photos ORDER BY rowid"))

    def take(self, mixed: str) -> Pending | None:
        """The photo with this hash, only the first time that it is asked for."""
        found = self._database.execute("SELECT pending FROM photos WHERE hash = ? AND NOT taken", [mixed]).fetchone()
        if not found:
            return None
        self._database.execute("UPDATE photos SET taken = 1 WHERE hash = ?", [mixed])
        return self._decode(found[0])

    def close(self) -> None:
        self._database.close()
