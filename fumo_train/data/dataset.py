"""`PriorDataset`: the trainer's crops, for a loop of your own."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from fumo_priors import FumoError, Store
from fumo_priors.interface import Tables, combine

from ..settings import PAPER_JITTER, TrainSettings
from .augment import Example
from .crops import PRIORS, Crops
from .stores import as_paths, open_complete, require_paired, require_same_priors


class PriorDataset(Dataset[dict[str, Tensor]]):
    """Item i is a random crop of sample i of the stores, as float32 (C, crop, crop) tensors by name.

    `mixed`, `target` and `intensity` are in [0, 1], and `residual` is signed. `reflection=True` adds that layer, and
    the scalar `has_reflection`. The stores' extra maps come under their names: all, or those in `extra`.
    `jitter=True` is the FUMO paper's colour jitter. `data` takes the other keys of [data], such as `flip` or `hue`.
    An item follows from the seed, the epoch and i alone.
    """

    def __init__(
        self,
        stores: str | Path | Sequence[str | Path],
        crop: int | None = None,
        seed: int = 0,
        *,
        jitter: bool = False,
        reflection: bool = False,
        extra: Sequence[str] | None = None,
        **data: Any,
    ) -> None:
        tables: Tables = {"train": {"seed": seed}, "data": {"crop": crop} | (PAPER_JITTER if jitter else {}) | data}
        settings = combine(TrainSettings, tables)
        opened = [open_complete(path) for path in as_paths(stores)]
        require_paired(opened)
        require_same_priors(opened)
        names = _all_extra(opened) if extra is None else [extra] if isinstance(extra, str) else extra
        self._crops = Crops(opened, settings.data, seed, [*PRIORS, *names, *["reflection"] * reflection])
        self.ids = [name for store in opened for name in store.ids]  # Of each item's sample.
        self._stores = np.repeat(range(len(opened)), list(map(len, opened)))
        self._epoch = torch.zeros((), dtype=torch.long).share_memory_()  # So that persistent workers see it change.

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        index = range(len(self))[index]
        rng = np.random.default_rng([self._crops.seed, index, int(self._epoch) + 1])
        return _as_tensors(self._crops.crop_of(int(self._stores[index]), self.ids[index], rng))

    def set_epoch(self, epoch: int) -> None:
        """Call it before each epoch, to get other crops."""
        self._epoch.fill_(epoch)

    def drawn(self, number: int) -> dict[str, Tensor]:
        """The very example of this number that `fumo train` draws, with replacement and by the stores' `weights`."""
        return _as_tensors(self._crops(number))


def _all_extra(stores: Sequence[Store]) -> list[str]:
    counts = sum((Counter(store.extra_names) for store in stores), Counter[str]())
    everywhere = [name for name, count in counts.items() if count == sum(map(len, stores))]
    if partly := [name for name in counts if name not in everywhere]:
        raise FumoError(
            f"Some samples have no extra map named {partly[0]!r}. Give it to them all, or name the maps that you "
            f"want, as in extra={everywhere}."
        )
    return everywhere


def _as_tensors(example: Example) -> dict[str, Tensor]:
    tensors = {name: torch.from_numpy(array) for name, array in example.items() if name != "seed"}
    return {name: one.permute(2, 0, 1).contiguous() if one.ndim else one for name, one in tensors.items()}
