"""What every weights file of a run says about itself."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from fumo_priors.interface import RUN_FORMAT, MapSettings, ScorerIdentity, Tables, counted, read_description

from ..settings import DataSettings, LoopSettings

RECORD = "run.json"


class Description(Struct, kw_only=True):
    """It is saved without any path."""

    format: int = RUN_FORMAT
    kind: str  # The method's name.
    preset: str
    settings: Tables  # [train], [data] and the method's own table, in full.
    stores: list[dict[str, Any]]  # Their names, sizes and fingerprints.
    validation_store: dict[str, Any] | None
    scorer: ScorerIdentity
    maps: MapSettings
    coarse_hash: str | None = None  # Of the weights file that a second stage was trained on.
    init: dict[str, Any] | None = None  # The `name`, `step` and `weights` hash of what it was fine-tuned from.
    examples_per_step: int = 0  # Over all processes and accumulated passes.
    model: Any = None  # The network's config, with the coarse stage's β.
    step: int = 0
    validation: dict[str, float] = {}  # At this step, if it was validated.
    best: float | None = None  # The best validation figure up to this step.
    skipped: list[int] = []  # The steps whose loss or gradient was not finite.
    earlier_rates: list[tuple[int, float]] = []  # Each learning rate that the run has left, after its last step.

    def __post_init__(self) -> None:
        # A file may also hold the defaults of other methods' tables.
        self.settings = {name: self.settings.get(name, {}) for name in ("train", "data", self.kind)}

    @property
    def loop(self) -> LoopSettings:
        return msgspec.convert(self.settings["train"], LoopSettings)

    @property
    def data(self) -> DataSettings:
        return msgspec.convert(self.settings["data"], DataSettings)


def describe(file: Path) -> Description:
    return msgspec.convert(read_description(file), Description)


def store_label(store: dict[str, Any]) -> str:
    return f"{store.get('name') or store['samples'][:8]} ({counted(store['count'], 'sample')})"
