"""Finding a method by its name."""

import functools
import pkgutil
from importlib import import_module
from pathlib import Path
from typing import TypeVar

from fumo_priors import FumoError

from .base import Method

AnyMethod = TypeVar("AnyMethod", bound=type[Method])
_METHODS: dict[str, type[Method]] = {}


def register(method: AnyMethod) -> AnyMethod:
    _METHODS[method.name] = method
    return method


def find_method(name: str) -> type[Method]:
    _import_ours()
    if name not in _METHODS:
        raise FumoError(f"There is no method {name!r}. fumo has {', '.join(sorted(_METHODS))}.")
    return _METHODS[name]


@functools.cache
def _import_ours() -> None:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        import_module(f".{module.name}", __package__)
