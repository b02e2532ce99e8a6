"""Finding a stored array by its key, among all the parts of one kind."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..settings import Shape
from .records import ArrayIndex, Kind, MapIndex, Statistics


class Stored(NamedTuple):
    """Where one image lies."""

    array: str  # The Zarr array's path.
    place: int
    shape: Shape
    checksum: int


@dataclass
class Stack:
    """One Zarr array of a part, with what its marker says of it."""

    kind: Kind
    part: Path
    name: str
    index: ArrayIndex
    bytes: int

    def stored(self, place: int) -> Stored:
        return Stored(f"{self.part}/{self.name}", place, self.index.shapes[place], self.index.checksums[place])


def stacks_of(part: Path, index: ArrayIndex | MapIndex, sizes: dict[str, int]) -> Iterator[Stack]:
    own: Any = part.parent.parent.name
    arrays = index.by_array() if isinstance(index, MapIndex) else {own: (own, index)}
    for name, (kind, rows) in arrays.items():
        if rows.keys:
            yield Stack(kind, part, name, rows, sum(size for file, size in sizes.items() if file.startswith(name)))


class Shelf:
    """For a reader. Where two parts have a key, the later one counts."""

    _STRIDE = 2**20  # More than any part's images.

    def __init__(self) -> None:
        self.stacks: list[Stack] = []
        self.keys: dict[str, int] = {}

    def add(self, stack: Stack) -> None:
        first = len(self.stacks) * self._STRIDE
        self.keys.update(zip(stack.index.keys, range(first, first + self._STRIDE), strict=False))
        self.stacks.append(stack)

    def __getitem__(self, key: str) -> Stored:
        number, place = divmod(self.keys[key], self._STRIDE)
        return self.stacks[number].stored(place)

    def statistics(self, key: str) -> Statistics:
        number, place = divmod(self.keys[key], self._STRIDE)
        return self.stacks[number].index.statistics[place]

    def holds_only(self, wanted: set[str]) -> bool:
        """And each of them once."""
        return len(self.keys) == sum(len(one.index.keys) for one in self.stacks) and wanted.issuperset(self.keys)

    def counting(self, number: int, wanted: set[str]) -> list[int]:
        """The places in that stack whose images are wanted, and are the ones that count."""
        first, keys = number * self._STRIDE, self.stacks[number].index.keys
        return [place for place, key in enumerate(keys) if key in wanted and self.keys[key] == first + place]


class HashedKeys:
    """For a job: keys known by `hash` alone. Python salts that in each process, so a rerun would undo a collision."""

    def __init__(self) -> None:
        self._hashes, self._owners = array("q"), array("i")
        self._parts: list[Path] = []

    def add(self, keys: list[str], part: Path) -> None:
        self._hashes.extend(map(hash, keys))
        self._owners.extend([len(self._parts)] * len(keys))
        self._parts.append(part)

    def sort(self) -> None:
        order = np.argsort(self._hashes, kind="stable")
        for values in (self._hashes, self._owners):
            np.asarray(values)[:] = np.asarray(values)[order]

    def part_of(self, key: object) -> Path | None:
        place = bisect_left(self._hashes, hash(key))
        is_there = place < len(self._hashes) and self._hashes[place] == hash(key)
        return self._parts[self._owners[place]] if is_there else None

    def __contains__(self, key: object) -> bool:
        return self.part_of(key) is not None
