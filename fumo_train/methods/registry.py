"""Finding a method by its name: among ours, in a file that the user names, or in an installed package."""

import functools
import pkgutil
import re
import sys
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import TypeVar

import msgspec

from fumo_priors import FumoError
from fumo_priors.interface import Table, expanded, fingerprint, is_extra_name

from ..data.crops import extra_names
from .base import Method

ENTRY_POINTS = "fumo.methods"
AnyMethod = TypeVar("AnyMethod", bound=type[Method])
_METHODS: dict[str, type[Method]] = {}


def register(method: AnyMethod) -> AnyMethod:
    """A decorator that makes a `Method` known under its `name`."""
    name = getattr(method, "name", "")
    if not re.fullmatch(r"[\w-]+", name) or name in ("train", "data"):
        raise FumoError(f"{method.__name__} needs a `name` of letters, digits and dashes, other than train and data.")
    if unknown := (
        {method.reads}
        if isinstance(method.reads, str)
        else {one for one in extra_names(method.reads) if not is_extra_name(one)}
    ):
        raise FumoError(f"`reads` of {name} takes a tuple of priors and of extra maps' names, not {min(unknown)!r}.")
    if not issubclass(method.Settings, Table):
        raise FumoError(f"`Settings` of {name} must be a subclass of `fumo_train.Settings`.")
    if not _is_ours(method):
        try:
            msgspec.json.schema(method.Settings)
        except TypeError:
            raise FumoError(f"`Settings` of {name} takes only what TOML can hold. A path is a `str`.") from None
        _import_ours()
        if name in _METHODS and _is_ours(_METHODS[name]):
            raise FumoError(f"{name} is one of fumo's own methods. Give yours another `name`.")
    _METHODS[name] = method
    return method


def find_method(name: str, plugin: str | Path | None = None) -> type[Method]:
    """Only `plugin` and installed packages are ever run. A name, which may come from a stranger's run, is no path."""
    _import_ours()
    if plugin:
        module = _run_file(expanded(plugin))
        theirs = [method.name for method in _METHODS.values() if method.__module__ == module]
        if name not in _METHODS or _is_ours(_METHODS[name]):
            has = f"it has {', '.join(theirs)}" if theirs else "it has no class marked with @register"
            raise FumoError(f"{plugin} has no method {name!r}: {has}.")
    if name not in _METHODS:
        for entry in entry_points(group=ENTRY_POINTS, name=name):
            if isinstance(loaded := entry.load(), type):
                register(loaded)
    if name not in _METHODS:
        known = sorted({*_METHODS, *entry_points(group=ENTRY_POINTS).names})
        raise FumoError(
            f"There is no method {name!r} among {', '.join(known)}. Name the file that has it with --plugin FILE.py, "
            "or install its package."
        )
    return _METHODS[name]


def our_methods() -> list[type[Method]]:
    _import_ours()
    return list(filter(_is_ours, _METHODS.values()))


def _is_ours(method: type[Method]) -> bool:
    return method.__module__.startswith(f"{__package__}.")


@functools.cache
def _import_ours() -> None:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        import_module(f".{module.name}", __package__)


def _run_file(file: Path) -> str:
    """As Python runs a script, so that it can import the files beside it. Gives its module's name."""
    if not file.is_file():
        raise FumoError(f"--plugin needs a Python file, and {file} is none.")
    module = ModuleType(f"fumo_plugin_{fingerprint(str(file := file.resolve()))}")
    module.__file__, sys.modules[module.__name__] = str(file), module
    sys.path.insert(0, str(file.parent))
    try:
        exec(compile(file.read_bytes(), file, "exec"), module.__dict__)
    finally:
        sys.path.remove(str(file.parent))
    return module.__name__
