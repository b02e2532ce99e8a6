"""Using each example several times, with its frozen features kept in between."""

import functools
from collections.abc import Callable

import numpy as np
import torch

from fumo_priors.interface.models import best_device

from ...data.augment import Example
from ...data.loader import collate
from ...settings import LoopSettings
from ..inputs import autocast
from .network import Network

_MOST_EXAMPLES, _MOST_PIXELS = 1024, 1024 * 192**2  # In a round, which then takes 1.7 GB.
_GROUP = 8  # The backbone is faster on this many together.


def repeated_index(index: int, size: int, repeats: int, seed: int) -> int:
    """The examples come in rounds of `size`, each of which is gone through once in order and then in new orders."""
    lap, place = divmod(index, size)
    if lap % repeats:
        place = _order(size, seed, lap)[place]
    return lap // repeats * size + place


@functools.lru_cache(4)
def _order(size: int, seed: int, lap: int) -> list[int]:
    return np.random.default_rng([seed, lap]).permutation(size).tolist()


def repeating(
    example: Callable[[int], Example], network: Network, repeats: int, loop: LoopSettings, crop: int
) -> Callable[[int], Example]:
    """An example always goes through the backbone in the same group, so its features are the same after resuming."""
    groups = max(1, min(_MOST_EXAMPLES, _MOST_PIXELS // crop**2) // _GROUP)

    @functools.lru_cache(groups + loop.loader_threads * 2)  # The loader reads ahead into the next round.
    def group(number: int) -> list[Example]:
        examples, device = [example(number * _GROUP + place) for place in range(_GROUP)], best_device()
        with autocast(device, loop.precision):
            features = network.frozen_features(collate(examples)["mixed"].to(device).contiguous())
        halved = {name: one.permute(0, 2, 3, 1).to("cpu", torch.float16).contiguous() for name, one in features.items()}
        return [images | {name: one[n].numpy() for name, one in halved.items()} for n, images in enumerate(examples)]

    def repeated(index: int) -> Example:
        number, place = divmod(repeated_index(index, groups * _GROUP, repeats, loop.seed), _GROUP)
        return group(number)[place]

    return repeated
