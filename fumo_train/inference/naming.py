"""Which file in an output folder belongs to which sample."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fumo_priors.interface import fingerprint, read_marks
from fumo_priors.interface.datasets import IMAGE_SUFFIXES, folded

EXTRAS = ("coarse", "compare")


class Marks(NamedTuple):
    """What a result's file says that it was made from. Both are empty in anybody else's file."""

    stamp: str  # A fingerprint of the photo, the weights and the options.
    photo: str  # The photo's content hash.

    @classmethod
    def read(cls, file: str | Path) -> "Marks":
        texts = read_marks(file)
        return cls(texts.get("fumo", ""), texts.get("fumo-origin", "").rpartition(" ")[2])

    def as_text(self) -> dict[str, str]:
        return {"fumo": self.stamp, "fumo-origin": self.photo}


def without_ending(name: str) -> str:
    return posixpath.splitext(name)[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def output_stems(ids: Sequence[str]) -> list[str]:
    """A relative path for each id, to which `.png`, or an extra such as `.coarse.png`, is added.

    It is the id less its ending. Ids that would collide keep their endings, and failing that get a hash.
    """
    names = ["/".join(part for part in one.replace("\\", "/").split("/") if part.strip(".")) or "_" for one in ids]
    stems = [without_ending(name) for name in names]
    for fallbacks in (names, [f"{name}-{fingerprint(one)[:8]}" for name, one in zip(names, ids, strict=True)]):
        taken = Counter(folded(stem) + extra for stem in stems for extra in ("", *(f".{one}" for one in EXTRAS)))
        stems = [other if taken[folded(stem)] > 1 else stem for stem, other in zip(stems, fallbacks, strict=True)]
    return stems
