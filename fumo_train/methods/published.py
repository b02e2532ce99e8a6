"""Weights that a method's authors have published, in their own layout."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fumo_priors import FumoError
from fumo_priors.interface import Tables, first_few

from ..data.augment import Example
from .inputs import Images


@dataclass
class Published:
    files: list[Path]  # Those that the network is made from.
    load: Callable[[], nn.Module]  # The method's own network, with these weights.
    # The authors' own inference, for --size published. First, from the (H, W, 3) uint8 photo and any (H, W) intensity
    # to both at the size of their result. Then, from the network and those as a batch of one, to its outputs.
    shrink: Callable[[np.ndarray, np.ndarray | None], tuple[np.ndarray, Example]]
    run: Callable[[Any, Images], Images]
    settings: dict[str, Any] = field(default_factory=dict)  # Of the method's table, where not the paper preset's.
    maps: Tables = field(default_factory=dict)  # The [maps] table that the weights learnt from, likewise.


def read_pth(file: Path) -> dict[str, Any]:
    """Never runs code from the file."""
    try:
        return dict(torch.load(file, map_location="cpu", weights_only=True))
    except FileNotFoundError:
        raise FumoError(f"{file} is missing.") from None
    except Exception:  # Unpickling can raise nearly anything.
        raise FumoError(
            f"{file} is damaged, or holds more than plain weights. fumo runs no code from such files."
        ) from None


def require_keys(place: object, missing: Iterable[str], unknown: Iterable[str], others: Iterable[str] = ()) -> None:
    lines = [
        *(f"{key} is missing" for key in sorted(missing)),
        *(f"{key} is unknown" for key in sorted(unknown)),
        *others,
    ]
    if lines:
        raise FumoError(f"{place} does not hold the authors' network:\n{first_few(lines, 10)}")


def checked(place: object, state: dict[str, Any], shapes: dict[str, tuple[int, ...]]) -> dict[str, Tensor]:
    """`state` in float32, if it has exactly these keys and shapes."""
    found = {key: tuple(getattr(value, "shape", ())) for key, value in state.items()}
    misshapen = [
        f"{key} is {found[key]}, not {shape}" for key, shape in shapes.items() if found.get(key, shape) != shape
    ]
    require_keys(place, shapes.keys() - state.keys(), map(str, state.keys() - shapes.keys()), misshapen)
    return {key: value.float() for key, value in state.items()}
