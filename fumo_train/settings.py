"""The settings that every method has, under [train] and [data]. A default is the FUMO paper's for its first stage."""

import functools
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from fumo_priors.interface import Count, Few, Positive, Table, Tables

Weight = Annotated[float, Meta(ge=0, le=1e9)]
Share = Annotated[float, Meta(ge=0, le=1)]
Side = Annotated[int, Meta(ge=16, le=4096)]
Width = Annotated[int, Meta(ge=1, le=2048)]
Depth = Annotated[int, Meta(ge=1, le=64)]
LEVELS = Meta(min_length=1, max_length=8)

PUBLISHED_LONG_SIDE = 1024  # The FUMO authors' results are no larger.
PAPER_JITTER = {"brightness": 0.2, "contrast": 0.2, "saturation": 0.2, "hue": 0.1}
# [train] for a small network on a CPU.
SHORT_RUN: dict[str, Any] = {"steps": 3000, "batch": 8, "learning_rate": 1e-3, "schedule": "cosine"}
SHORT_RUN |= {"validate_every": 1000, "loader_threads": 1}
# What may change when a run is continued.
OPERATIONAL = {
    *(
        f"train.{name}"
        for name in ("steps", "learning_rate", "examples", "batch", "accumulation", "precision", "compile")
    ),
    *(f"train.{name}" for name in ("gradient_checkpointing", "checkpoint_every", "validate_every", "loader_threads")),
    "data.cache_gb",
}


class Settings(Table, frozen=True):
    """The base of a method's own settings. Each has a type and a default."""


class LoopSettings(Table, frozen=True):
    steps: Count = 100_000
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    examples: Annotated[int, Meta(ge=1, le=65_536)] | None = None  # In a step. It sets `accumulation`, if not given.
    batch: Few = 1  # For each process and each accumulated pass. The `paper` presets take what the GPU can hold.
    accumulation: Few = 1
    learning_rate: Positive = 5e-5
    weight_decay: Weight = 0.01
    clip_norm: Weight = 1.0  # 0 clips nothing.
    schedule: Literal["constant", "cosine"] = "constant"  # Cosine warms up over the first 5% of the steps.
    validate_samples: Count = 100
    precision: Literal["auto", "bfloat16", "float32"] = "auto"  # Auto is bfloat16 where the hardware has it.
    gradient_checkpointing: bool | None = None  # By default, where one example would not fit without it.
    compile: bool = False  # With torch.compile, which takes minutes at each start.
    checkpoint_every: Count | None = None  # In steps. By default, as often as costs under 2% of the time.
    validate_every: Count = 2000
    loader_threads: Annotated[int, Meta(ge=1, le=256)] = 4


class DataSettings(Table, frozen=True):
    weights: tuple[Weight, ...] = ()  # How often each store is drawn from; by default, by its size.
    crop: Annotated[Side, Meta(multiple_of=16)] | None = None  # By default the most that fits, up to 128.
    short_sides: tuple[Side, Side] | None = None  # Crop as if resized to a short side in this range.
    flip: bool = True
    upside_down: bool = True  # With `flip`: from top to bottom too, and not only from side to side.
    transpose: bool = False  # With `flip`: the four sideways orientations too.
    brightness: Share = 0.0
    contrast: Share = 0.0
    saturation: Share = 0.0
    hue: Share = 0.0  # In turns.
    recipe: Literal["paper", "varied", "glass", "faint"] = "glass"  # For the pairs that are blended from --clean.
    fresh_share: Annotated[float, Meta(gt=0, lt=1)] = 0.5  # Their share of the examples, if there are stores too.
    cache_gb: Weight = 0.0  # For decoded samples, in each process.

    def __post_init__(self) -> None:
        if self.short_sides and self.short_sides[0] > self.short_sides[1]:
            raise ValueError("short_sides must rise")

    @property
    def usual_side(self) -> int | None:
        """The middle of `short_sides`, at which such a model then works."""
        return sum(self.short_sides) // 2 if self.short_sides else None


class TrainSettings(Table, frozen=True):
    train: LoopSettings = LoopSettings()
    data: DataSettings = DataSettings()
    own: Any = None  # The method's table.


@functools.cache
def settings_type(name: str, own: type[Table]) -> type[TrainSettings]:
    """`TrainSettings` in which a method's own table has its name."""
    field = ("own", own, msgspec.field(default_factory=own, name=name))
    return msgspec.defstruct("TrainSettings", [field], bases=(TrainSettings,), frozen=True)  # type: ignore[return-value]


def as_tables(settings: object) -> Tables:
    """As they come back from a run's record, with lists for tuples."""
    return dict(msgspec.json.decode(msgspec.json.encode(settings)))
