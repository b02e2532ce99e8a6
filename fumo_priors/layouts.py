"""Pairing the images in a folder, by the layouts of the public datasets."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from .errors import FumoError
from .manifest import Entry, Listing, read_manifest

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".heic", ".heif")
# `fumo synth` leaves these in its folder. Only its manifest knows which pairs share a scene.
SYNTHESIS_RECORD, SYNTHESIS_MANIFEST = "synth.json", "manifest.jsonl"
REAL_TEST_IDS = {3, 4, 9, 12, 15, 22, 23, 25, 29, 39, 46, 47, 58, 86, 87, 89, 93, 103, 107, 110}

# Sibling folders of mixed images and targets, in lower case. The first match for a target wins.
_FOLDER_PAIRS = (
    ("blended", "transmission_layer"),
    ("blend", "transmission_layer"),
    ("natural_i", "natural_t"),
    ("testb", "testa1"),
    ("blend", "transmission"),
    ("blended", "transmission"),
    ("reflection", "transmission"),  # RR4K
)
MIXED_FOLDERS = {mixed for mixed, _ in _FOLDER_PAIRS}
_MIXED_NAMES = {"blend", "blended", "mixed", "input", "inputs"}
_LAYER_FOLDER = "reflection_layer"
# Folders that hold clean images or reflection layers, whatever stands beside them.
_TARGET_FOLDER = re.compile(
    r"transmi(ssion|tted).*|reflection_layer|natural_t|testa\d|gts?([_ -].*)?|.*[_ -]gt|ground[_ -]?truths?|targets?"
)
# Folders that may hold targets: it depends on whether a sibling has the same file names.
_MAYBE_TARGET_FOLDER = re.compile(r"clean|clear|labels?|background|reference|t|outputs?|results?")
_ROLE_LETTER = re.compile(r"(?<![^-_ ])[mgr](?![^-_ ])")  # SIR²: m.jpg, or ab-5-m-11.png
_NAME_THEM = (
    "Name the folders with --mixed DIR --target DIR, or take every image as a photo with "
    "`fumo manifest FOLDER --unpaired`."
)


def pair_folder(root: Path, unpaired: bool = False, skip: Path | None = None) -> Listing:
    """Recognise every dataset below `root`. Without any, or with `unpaired`, each image is a photo."""
    tree = _Tree(root, skip=skip)
    if not unpaired:
        for folder in tree.synthesised:
            _take_synthesised(tree, folder)
        for folder in list(tree.subfolders):
            _pair_sibling_folders(tree, folder)
            _pair_video_frames(tree, folder)
            _pair_role_letters(tree, folder)
        _refuse_unclaimed_targets(tree)
    is_dataset = bool(tree.listing.entries)
    for image in tree.take(""):
        if not is_dataset or "blended" in image.lower().split("/")[:-1]:
            tree.add(image)
        else:
            tree.listing.unmatched[image] = "outside the paired folders"
    tree.listing.entries.sort(key=lambda entry: entry.id)
    return tree.listing


def pair_named_folders(mixed: Path, target: Path, reflection: Path | None = None) -> Listing:
    """Pair the images of folders whose roles the user has stated, by their names."""
    folders = [folder for folder in (mixed, target, reflection) if folder]
    for folder in folders:
        if not folder.is_dir():
            raise FumoError(f"{folder} is not a folder.")
    if len(set(folders)) < len(folders):
        raise FumoError("The mixed, target and reflection folders must differ.")
    root = Path(os.path.commonpath(folders))
    tree = _Tree(root, folders)
    _pair_by_name(tree, *("/".join(folder.relative_to(root).parts) for folder in folders))
    tree.listing.origin = str(mixed)
    return tree.listing


class _Tree:
    """The images below a root that no layout has taken yet. Paths are relative, with forward slashes."""

    def __init__(self, root: Path, only: list[Path] | None = None, skip: Path | None = None) -> None:
        self.root, self.skip = root, skip
        self.listing = Listing(str(root), [])
        self.images: dict[str, list[str]] = {}
        self.subfolders: dict[str, list[str]] = {}
        self.synthesised: list[str] = []
        for start in only or [root]:
            self._walk("/".join(start.relative_to(root).parts), frozenset())

    def _walk(self, folder: str, ancestors: frozenset[Path]) -> None:
        place = (self.root / folder).resolve()
        self.images[folder], self.subfolders[folder] = [], []
        if place in ancestors or (folder and place == self.skip):  # The first is a link back up the tree.
            return
        for child in sorted(os.scandir(place), key=lambda child: child.name):
            if child.name.startswith(".") or child.name in ("__MACOSX", "@eaDir", "lost+found"):
                continue
            if child.is_dir():
                if not child.name.endswith(".zarr"):
                    self.subfolders[folder].append(posixpath.join(folder, child.name))
            elif child.name == SYNTHESIS_RECORD:
                self.synthesised.append(folder)
            elif child.name.lower().endswith(IMAGE_SUFFIXES):
                self.images[folder].append(posixpath.join(folder, child.name))
        for subfolder in self.subfolders[folder]:
            self._walk(subfolder, ancestors | {place})

    def peek(self, folder: str) -> Iterator[str]:
        yield from self.images[folder]
        for subfolder in self.subfolders[folder]:
            yield from self.peek(subfolder)

    def take(self, folder: str) -> list[str]:
        taken, self.images[folder] = self.images[folder], []
        return taken + [image for subfolder in self.subfolders[folder] for image in self.take(subfolder)]

    def children(self, folder: str) -> dict[str, str]:
        return {folded(posixpath.basename(subfolder)): subfolder for subfolder in self.subfolders[folder]}

    def add(
        self,
        mixed: str,
        targets: list[str] | None = None,
        reflections: list[str] | None = None,
        group: str | None = None,
    ) -> None:
        """`targets` are the candidates: None for a plain photo, and a problem unless there is exactly one."""
        entry = Entry(mixed, f"{self.listing.origin}/{mixed}", group=group)
        for role, candidates in (("target", targets), ("reflection", reflections)):
            if candidates and len(candidates) > 1:
                candidates = [c for c in candidates if _suffix(c) == _suffix(mixed)] or candidates
            if candidates and len(candidates) > 1:
                entry.problem = f"several files could be its {role}: {', '.join(candidates)}"
            elif candidates:
                setattr(entry, role, f"{self.listing.origin}/{candidates[0]}")
        if targets == []:
            entry.problem = "no target matches its name"
        self.listing.entries.append(entry)

    def leave_unmatched(self, by_name: dict[str, list[str]], used: set[str]) -> None:
        for name in sorted(by_name.keys() - used):
            self.listing.unmatched |= dict.fromkeys(by_name[name], "no mixed image matches its name")


def folded(name: str) -> str:
    """Equal for names that a file system on macOS or Windows takes for one."""
    return unicodedata.normalize("NFC", name).casefold()


def _suffix(image: str) -> str:
    return image.rpartition(".")[2].lower()


def _name_within(image: str, folder: str) -> str:
    """What pairing goes by: the path below `folder`, without its ending or letter case."""
    return folded(image[len(folder) :].lstrip("/").rpartition(".")[0])


def _by_name(images: list[str], folder: str) -> dict[str, list[str]]:
    named = defaultdict(list)
    for image in images:
        named[_name_within(image, folder)].append(image)
    return dict(named)


def looks_like_targets(folder_name: str) -> bool:
    return bool(_TARGET_FOLDER.fullmatch(folded(folder_name)))


def _take_synthesised(tree: _Tree, folder: str) -> None:
    manifest = tree.root / folder / SYNTHESIS_MANIFEST
    if not manifest.exists():
        raise FumoError(f"`fumo synth` has not finished {manifest.parent}. Run it again to continue.")
    tree.take(folder)
    for entry in read_manifest(manifest).entries:
        entry.id = posixpath.join(folder, entry.id)
        tree.listing.entries.append(entry)


def _pair_sibling_folders(tree: _Tree, folder: str) -> None:
    children = tree.children(folder)
    for mixed, target in _FOLDER_PAIRS:
        if mixed in children and target in children:
            _pair_by_name(tree, children.pop(mixed), children.pop(target), children.pop(_LAYER_FOLDER, None))
            if "reflection" in children:
                why = "reflection/ may hold mixed images or layers; say which with --mixed or --reflection"
                tree.listing.unmatched |= dict.fromkeys(tree.take(children.pop("reflection")), why)


def _pair_by_name(tree: _Tree, mixed: str, target: str, reflection: str | None = None) -> None:
    # The deepest folder first, in case one lies inside another.
    folders = sorted({mixed, target, reflection} - {None}, key=lambda folder: -len(folder or ""))
    named = {folder: _by_name(tree.take(folder), folder) for folder in folders if folder is not None}
    targets, reflections = named[target], {} if reflection is None else named[reflection]
    first = len(tree.listing.entries)
    for name, images in named[mixed].items():
        for image in images:
            tree.add(image, targets.get(name, []), reflections.get(name))
    for layer in (targets, reflections):
        tree.leave_unmatched(layer, set(named[mixed]))

    test_names = {str(number) for number in REAL_TEST_IDS}
    if test_names < named[mixed].keys() <= {str(number) for number in range(max(REAL_TEST_IDS) + 1)}:
        added = tree.listing.entries[first:]
        tree.listing.real_test += [entry for entry in added if _name_within(entry.id, mixed) in test_names]


def _pair_video_frames(tree: _Tree, folder: str) -> None:
    """RRW: `<scene>/frame.jpg` beside `GT_*/<scene>_GT.png`."""
    children = tree.children(folder)
    truth = [children.pop(name) for name in list(children) if name == "gt" or name.startswith("gt_")]
    names = {_name_within(image, place) for place in truth for image in tree.peek(place)}
    if not any(f"{scene}_gt" in names for scene in children):
        return
    targets: dict[str, list[str]] = defaultdict(list)
    for place in truth:
        for name, images in _by_name(tree.take(place), place).items():
            targets[name] += images
    for scene, place in children.items():
        for frame in tree.take(place):
            tree.add(frame, targets.get(f"{scene}_gt", []), group=place)
    tree.leave_unmatched(targets, {f"{scene}_gt" for scene in children})


def _pair_role_letters(tree: _Tree, folder: str) -> None:
    """SIR²: one folder holds a scene's mixed (m), clean (g) and reflection (r) images."""
    roles: dict[str, dict[str, list[str]]] = {letter: defaultdict(list) for letter in "mgr"}
    others = []
    for image in tree.images[folder]:
        name = _name_within(image, folder)
        if letters := list(_ROLE_LETTER.finditer(name)):
            letter = letters[-1]
            roles[letter[0]][f"{name[: letter.start()]}*{name[letter.end() :]}"].append(image)
        else:
            others.append(image)
    if not roles["m"].keys() & roles["g"].keys() or 2 * len(others) > len(tree.images[folder]):
        return
    tree.images[folder] = others
    for name, images in roles["m"].items():
        # Postcard shoots one scene, `ab` in ab-5-m-11, at several settings and in several folders.
        scene = postcard[1] if (postcard := re.match(r"([a-z]+)-\d+-\*", name)) else folder or None
        for image in images:
            alone = postcard or len(roles["m"]) == 1
            tree.add(image, roles["g"].get(name, []), roles["r"].get(name), scene if alone else None)
    for letter_name in "gr":
        tree.leave_unmatched(roles[letter_name], set(roles["m"]))


def _refuse_unclaimed_targets(tree: _Tree) -> None:
    """Stop where taking the remaining images as photos could feed clean targets in as mixed images."""
    if tree.listing.entries:
        return
    for folder in tree.subfolders:
        children = tree.children(folder)
        for name, place in children.items():
            certain = _TARGET_FOLDER.fullmatch(name)
            beside_mixed = name not in _MIXED_NAMES and children.keys() & _MIXED_NAMES
            if not certain and not beside_mixed and not _MAYBE_TARGET_FOLDER.fullmatch(name):
                continue
            names = _by_name(list(tree.peek(place)), place).keys()
            twins = [
                sibling
                for sibling in children.values()
                if sibling != place and names & _by_name(list(tree.peek(sibling)), sibling).keys()
            ]
            if twins or (certain and names):
                partner = f"{twins[0]}/ has the same names" if twins else "no folder beside it matches"
                raise FumoError(
                    f"The layout of {tree.root} is ambiguous: {place}/ looks like clean targets and "
                    f"{partner}, which is no known layout. {_NAME_THEM}"
                )
        if {"blended", "blend"} & children.keys() and "reflection" in children:
            raise FumoError(
                f"The layout of {tree.root} is ambiguous: {children['reflection']}/ could hold mixed images "
                f"or reflection layers, and there are no targets. {_NAME_THEM}"
            )
        images = [_name_within(image, folder) for image in tree.images[folder]]
        if clean := [name for name in images if re.search(r"[_-](gt|target|transmission)$", name)]:
            raise FumoError(
                f"The layout of {tree.root} is ambiguous: names like {clean[0]} in {folder or '.'}/ look "
                f"like clean targets. Write a manifest that pairs them. {_NAME_THEM}"
            )
