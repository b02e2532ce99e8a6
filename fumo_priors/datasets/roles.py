"""What the words in a file's or a folder's name say about the part that it plays in a pair."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

MIXED_WORDS = ("m", "mixed", "blend", "blended", "input", "inputs")
TARGET_WORDS = ("g", "gt", "gts", "target", "targets", "transmission", "transmitted", "truth")
LAYER_WORDS = ("r", "reflection")
# These are ordinary words too, so they count only beside a name that differs in nothing else.
_MAYBE_MIXED: tuple[str, ...] = ("i", "in", "mix", "lq", "glass", "degraded", "source", "src", "mixture")
_MAYBE_MIXED += ("refl", "reflect", "reflected", "reflections")
_MAYBE_TARGET = (
    *("t", "b", "bg", "hq", "clean", "clear", "label", "labels", "background", "reference", "trans"),
    *("output", "outputs", "result", "results"),
)
_ALL_TARGETS = {*TARGET_WORDS, *_MAYBE_TARGET}
_ALL_WORDS = {*MIXED_WORDS, *LAYER_WORDS, *_MAYBE_MIXED, *_ALL_TARGETS}
_TARGET_FOLDER = re.compile(
    r"(.*[_ -])?(transmi(ssion|tted)(_layer)?|reflection_layer|gts?|ground[_ -]?truths?)([_ -].*)?"
    r"|natural_t|testa\d|targets?"
)
# Phrases that count as one word.
_PHRASES = {
    r"ground[_ -]?truths?": "gt",
    r"(?<=transmission|..reflection)[_ -]layer": "",
    r"(?<![a-z])(without|wo|no|non)[_ -]?(refl[a-z]*|glass)|(refl[a-z]*|glass)[_ -]?free": "clean",
    r"(?<![a-z])with[_ -]?(refl[a-z]*|glass)": "glass",
}
_ANY_PHRASE = re.compile("|".join(_PHRASES))
_TWO_DOMAINS = re.compile(r"(train|test|val)[_ -]?[ab]")


def folded(name: str) -> str:
    """Equal for names that a file system on macOS or Windows takes for one."""
    return unicodedata.normalize("NFC", name).casefold()


def words(name: str) -> list[str]:
    """Its words and numbers in lower case: `valGT_03` has val, gt and 03."""
    spaced = folded(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    for phrase, word in _PHRASES.items() if _ANY_PHRASE.search(spaced) else ():
        spaced = re.sub(phrase, word, spaced)
    return re.findall(r"[^\W\d_]+|\d+", spaced)


def without_role(name: str) -> tuple[tuple[str, ...], str]:
    """Its other words, and its last role word or an empty string."""
    found = words(name)
    for place in reversed(range(len(found))):
        if found[place] in _ALL_WORDS:
            return (*found[:place], *found[place + 1 :]), found[place]
    return tuple(found), ""


def looks_like_targets(folder_name: str) -> bool:
    return bool(_TARGET_FOLDER.fullmatch(folded(folder_name)))


def may_be_targets(folder_name: str, siblings: Iterable[str] = ()) -> bool:
    """Whether it would be, if a folder beside it had the same file names."""
    rest, word = without_role(folder_name)
    return (word in _ALL_TARGETS - {"b"} and (not rest or rest in map(tuple, map(words, siblings)))) or bool(
        _TWO_DOMAINS.fullmatch(folded(folder_name))
    )


def role_twins(names: Iterable[str], both_marked: bool = False) -> tuple[str, str] | None:
    """Two names that differ only in a role's word or letter, the likely target second.

    Unless `both_marked`, the first may simply lack the word, as `7` does beside `7_clean`.
    """
    by_rest: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    lettered = set()  # Names that run through the alphabet, where a letter is no role.
    for name in names:
        rest, word = without_role(name)
        by_rest[rest][word] = name
        if not word and rest and len(rest[-1]) == 1 and rest[-1] in "cdefh":
            lettered.add(rest[:-1])
    for rest, by_word in by_rest.items():
        for target in sorted(by_word.keys() & _ALL_TARGETS):
            is_letter = len(target) == 1
            others = by_word.keys() - _ALL_TARGETS - ({""} if target == "b" or both_marked else set())
            if others and not (is_letter and rest in lettered):
                return by_word[max(others)], by_word[target]
    return None
