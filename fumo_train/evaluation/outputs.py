"""Finding each sample's result in a folder of any method's outputs."""

import itertools
import posixpath
from collections import Counter, defaultdict
from pathlib import Path

from fumo_priors import FumoError
from fumo_priors.interface import BadInput, content_hash, read_bytes
from fumo_priors.interface.datasets import MIXED_FOLDERS, Entry, folded, pair_folder

from ..inference.naming import EXTRAS, Marks, output_stems, without_ending

PLAIN = "{name}"


def outputs_as_photos(folder: Path) -> list[Entry]:
    entries = pair_folder(folder, unpaired=True, with_outputs=True).entries
    if not (results := [entry for entry in entries if not _is_extra(without_ending(entry.id))]):
        raise FumoError(f"{folder} holds no images.")
    return results


def find_outputs(entries: list[Entry], folder: Path, pattern: str, check: bool) -> list[str | BadInput]:
    """Each sample's file, or why it has none. With `check`, a result that records its photo is never another's."""
    if PLAIN not in pattern:
        raise FumoError(f"--pattern needs {PLAIN} where a photo's name goes, as in '{PLAIN}_output'.")
    available = defaultdict(list)
    for output in pair_folder(folder, unpaired=True, with_outputs=True).entries:
        available[folded(without_ending(output.id))].append(output.mixed)
    photo_of = {file: Marks.read(file).photo for files in available.values() for file in files if Path(file).is_file()}
    results_of = defaultdict(list)
    for name, files in available.items():
        for file in files if not _is_extra(name) else ():
            results_of[photo_of.get(file)].append(file)
    any_marked, some_names = check and any(photo_of.values()), list(available)[:200]

    def find(entry: Entry, name: str) -> str:
        photo = content_hash(read_bytes(entry.mixed)) if any_marked else ""
        named = available.get(name, [])
        files = [file for file in named if not check or photo_of.get(file) in ("", photo)]
        # `remove A B` puts each source's name before the names that they share.
        if not files and photo and pattern == PLAIN:
            files = results_of[photo]
            files = files[:1] if len({Marks.read(file) for file in files}) == 1 else files
        if len(files) > 1:
            raise BadInput(f"several files could be its output: {', '.join(files)}")
        if not files and named:
            raise BadInput(f"{named[0]} was made from another photo of that name")
        if not files:
            similar = next((one for one in some_names if pattern == PLAIN and _extends(one, name)), None)
            hint = f"; for names like {similar}, give --pattern '{similar.replace(name, PLAIN, 1)}'" if similar else ""
            raise BadInput(f"{folder} has no {name}.png{hint}")
        return files[0]

    found: list[str | BadInput] = []
    for entry, name in zip(entries, _names(entries, pattern, set(available)), strict=True):
        try:
            found.append(find(entry, name))
        except BadInput as error:
            found.append(error)
    return found


def _names(entries: list[Entry], pattern: str, available: set[str]) -> list[str]:
    """As `fumo remove` names them, or so with leading folders left off: whichever finds the most."""
    stems = [folded(stem) for stem in output_stems([entry.id for entry in entries])]
    levels = zip(*(stem.split("/")[:-1] for stem in stems), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    spellings = [[stem.split("/", dropped)[-1] for stem in stems] for dropped in range(shared + 1)]
    without_role = ["/".join(part for part in stem.split("/") if part not in MIXED_FOLDERS) for stem in stems]
    if max(Counter(without_role).values()) == 1:
        spellings.append(without_role)
    pattern = folded(without_ending(pattern))
    spellings = [
        [posixpath.join(place, pattern.replace(PLAIN, name)) for place, name in map(posixpath.split, spelling)]
        for spelling in spellings
    ]
    best = max(spellings, key=lambda names: sum(name in available for name in names))
    return best if available & set(best) else spellings[-1]


def _is_extra(name: str) -> bool:
    return name.endswith(tuple(f".{extra}" for extra in EXTRAS))


def _extends(longer: str, name: str) -> bool:
    return longer.startswith(name) and longer[len(name) :][:1] in ("_", "-", "/", ".")
