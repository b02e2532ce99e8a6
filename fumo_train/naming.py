"""Which file in an output folder belongs to which sample."""

import posixpath
from collections import Counter
from collections.abc import Sequence

from fumo_priors.layouts import IMAGE_SUFFIXES, folded
from fumo_priors.settings import fingerprint

EXTRAS = ("coarse", "compare")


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
