"""Every constant of the priors as a named setting, and the fingerprints derived from them."""

import hashlib
import json
import math
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from .errors import FumoError
from .runtime.progress import log
from .runtime.threads import MAX_WORKERS

QWEN = "Qwen/Qwen2.5-VL-7B-Instruct"
LIGHT = "light"
BRIGHTNESS = "brightness"
IMPORTED = "imported"  # In place of a model: intensity maps that were made elsewhere.
LABELS = ("None", "Minor", "Mid", "Major", "Critical")

Shape = tuple[int, int]  # (height, width)
Count = Annotated[int, Meta(ge=1, le=10**9)]
Few = Annotated[int, Meta(ge=1, le=4096)]  # Of things that each take memory or a thread.
Positive = Annotated[float, Meta(gt=0, le=1e9)]
Size = Annotated[int, Meta(ge=8, le=4096)] | Literal["native"]
Backend = Literal["auto", "vllm", "server", "transformers"]


class Table(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """One table of a settings file."""


class ScorerSettings(Table, frozen=True):
    """What changes the evidence."""

    model: str = QWEN
    # A hub branch, tag or commit. A store records the commit, or a digest of a model folder's files.
    revision: str = "main"
    patch_prompt: str = (
        "This picture is a small crop of a photo. How severe is the reflection in it, if there is any? "
        "Reply with exactly one of these words and nothing else: None, Minor, Mid, Major, Critical."
    )
    # {width} and {height} become the size that the model sees.
    box_prompt: str = (
        "This photo is {width} pixels wide and {height} pixels high. Find every area with a reflection, "
        "ghosting, a double image, or an unnatural spot or streak of light. Give one tight box for each "
        "contiguous area. Reply with only a list, [[x1, y1, x2, y2], ...], or [] if there are none."
    )
    # (long side, patch size): the largest long side that the photo exceeds decides.
    patch_sizes: tuple[tuple[int, Annotated[int, Meta(ge=16, le=1024)]], ...] = (
        (1900, 200),
        (1000, 170),
        (750, 130),
        (0, 80),
    )
    box_max_pixels: Annotated[int, Meta(ge=4096, le=200_000_000)] = 2_000_000
    box_max_tokens: Annotated[int, Meta(ge=1, le=32_768)] = 200
    # A new store fills these in from `NEW_STORE`. One that lacks them was scored as `_UNRECORDED` says.
    box_repetition_penalty: Annotated[float, Meta(gt=0, le=2)] | None = None
    head_dtype: Literal["float32", "model"] | None = None  # Of the last layer, which gives the logits.

    def __post_init__(self) -> None:
        if not any(long_side <= 0 for long_side, _ in self.patch_sizes):
            raise ValueError("patch_sizes needs an entry for long side 0, so that every photo has a size")

    def pinned_as(self, name: str) -> "ScorerIdentity | None":
        """The identity of a scorer that has no weights, if `model` is its name."""
        return ScorerIdentity(msgspec.structs.replace(self, revision=""), name, False) if self.model == name else None


NEW_STORE: dict[str, Any] = {"box_repetition_penalty": 1.05, "head_dtype": "float32"}
_UNRECORDED = {"box_repetition_penalty": 1.0, "head_dtype": "model"}
# Format 1 put this in the fingerprints of scorers that read no prompt, whose stores and runs must go on matching.
_UNREAD_PROMPT = (
    "This picture is a small crop of a photo that may have been shot through glass. How strong is the reflection in "
    "it? Reply with exactly one of these words and nothing else: None, Minor, Mid, Major, Critical."
)


class MapSettings(Table, frozen=True):
    """What changes the maps. None of it repeats any scoring."""

    size: Size = 768  # The short side. Smaller photos are enlarged, so that training can crop any of them.
    temperature: Positive = 1.0
    boost: Annotated[float, Meta(ge=1, le=100)] = 1.5
    boost_cap: Positive = 3.8
    # Ours boosts once and never lowers a score. The authors' boosts for each box, and caps whatever is inside one.
    boost_rule: Literal["union", "authors"] = "union"
    guide_blur: Annotated[int, Meta(ge=1, le=10_001)] = (
        23  # The Gaussian's width in source pixels; OpenCV's rule gives its sigma.
    )
    radius_in_patches: Annotated[float, Meta(gt=0, le=100)] = 1.5
    epsilon: Annotated[float, Meta(ge=1e-6, le=1e9)] = 0.01**2  # For a guide in [0, 1]. Less gives NaN.
    score_range: tuple[Positive, Positive] = (1.0, 4.0)  # The scores that become intensity 0 and 1.
    residual_levels: Annotated[int, Meta(ge=1, le=6)] = 5  # More would overflow the fixed-point sums.

    def __post_init__(self) -> None:
        if self.guide_blur % 2 == 0:
            raise ValueError("guide_blur must be odd")
        if not self.score_range[0] < self.score_range[1] < math.inf:
            raise ValueError("score_range must rise")

    def essentials(self) -> dict[str, Any]:
        """What fingerprints cover. The first stores had no choice of boost rule."""
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value != "union"}


class ServerSettings(Table, frozen=True):
    urls: tuple[str, ...] = ()
    concurrency: Few = 64  # Requests in flight for each server.
    timeout: Annotated[float, Meta(gt=0, le=86_400)] = (
        300.0  # Seconds for one request, its wait in the server's queue included.
    )
    attempts: Annotated[int, Meta(ge=1, le=1000)] = (
        10  # With the back-off this outlasts a server's restart: about three minutes.
    )
    backoff: Annotated[float, Meta(gt=0, le=3600)] = (
        1.0  # Seconds before the first retry. It doubles, up to 30 times this.
    )


class TransformersSettings(Table, frozen=True):
    patch_batch: Few = 32
    box_batch: Few = 4  # A box query has up to 2,550 image tokens, a patch at most 49.


class RunSettings(Table, frozen=True):
    """Where and how fast the work runs. None of it is in a fingerprint."""

    backend: Backend = "auto"
    workers: Annotated[int, Meta(ge=1, le=MAX_WORKERS)] | None = (
        None  # Local Dask workers; by default one for each core that memory allows.
    )
    scheduler: str | None = None
    engines: Annotated[int, Meta(ge=1, le=64)] | None = (
        None  # vLLM engines; by default as many as the visible GPUs allow.
    )
    checkpoint_seconds: Positive = 30.0  # The most scoring that a crash can lose.
    # A new store stops if the model gives the five labels less than this share of its probability.
    least_label_share: Annotated[float, Meta(ge=0, lt=1)] = 0.5


class Settings(Table, frozen=True):
    scorer: ScorerSettings = ScorerSettings()
    maps: MapSettings = MapSettings()
    run: RunSettings = RunSettings()
    server: ServerSettings = ServerSettings()
    transformers: TransformersSettings = TransformersSettings()
    vllm: dict[str, Any] = msgspec.field(default_factory=dict)  # Passed to `vllm.LLM` as it is.

    def __post_init__(self) -> None:
        if self.run.backend == "server" and not self.server.urls:
            raise ValueError("--backend server needs --server URL")
        if self.run.backend in ("vllm", "transformers") and self.server.urls:
            raise ValueError(f"--server and --backend {self.run.backend} exclude each other")


class ScorerIdentity(Struct, frozen=True):
    """A scorer's settings with its model pinned down."""

    settings: ScorerSettings
    family: str  # The model's `model_type`, which decides the units of its boxes.
    from_folder: bool  # Then `settings.model` is only the place where the model was last seen.

    def essentials(self) -> dict[str, Any]:
        fields = msgspec.structs.asdict(self.settings)
        for name, value in _UNRECORDED.items():
            if fields[name] in (None, value):
                del fields[name]
        if self.family in (LIGHT, BRIGHTNESS, IMPORTED) and fields["patch_prompt"] == ScorerSettings().patch_prompt:
            fields["patch_prompt"] = _UNREAD_PROMPT
        return fields | {"model": "a model folder"} if self.from_folder else fields

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.essentials())


Tables = dict[str, dict[str, Any]]
_OPTIONS = {"server.urls": "server", "run.backend": "backend", "run.workers": "workers", "coarse.base": "base"}
_OPTIONS |= {"scorer.teacher": "teacher", "data.weights": "weights"}
_SECRETS = ("server.urls", "vllm.hf_token")
AnyTable = TypeVar("AnyTable", bound=Struct)


def fingerprint(*values: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest()[:16]


def read_config(config: str | Path | Tables | None) -> Tables:
    """The tables of a TOML file, or of a dict shaped like one."""
    if config is None or isinstance(config, dict):
        return config or {}
    try:
        return tomllib.loads(Path(config).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise FumoError(f"Cannot read {config}: {error.strerror}.") from None
    except RecursionError:
        raise FumoError(f"{config} is nested too deeply for a settings file.") from None
    except ValueError as error:
        raise FumoError(f"{config} is not TOML in UTF-8: {error}") from None


def option_tables(size: int | str | None, server: str | Sequence[str] | None, **run: Any) -> Tables:
    """A command's --size, --server and options under [run], as a settings file would have them."""
    return {
        "maps": {"size": int(size) if isinstance(size, str) and size.isdecimal() and len(size) < 10 else size},
        "run": run,
        "server": {"urls": [server] if isinstance(server, str) else server or None},
    }


def combine(kind: type[AnyTable], *layers: Tables) -> AnyTable:
    """Settings in which each layer overrides the earlier ones, key by key. None overrides nothing."""
    tables: Tables = {}
    for layer in layers:
        for name, table in layer.items():
            if not isinstance(table, dict):
                known = ", ".join(f"[{field}]" for field in kind.__struct_encode_fields__)
                raise FumoError(f"Bad setting: `{name}` must stand in one of the tables {known}.")
            tables.setdefault(name, {}).update({key: value for key, value in table.items() if value is not None})
    try:
        return msgspec.convert(tables, kind)
    except (msgspec.ValidationError, RecursionError) as error:
        reason = str(error).replace("`$.", "`").replace("Object contains unknown field", "unknown name")
        raise FumoError(f"Bad setting: {reason}.") from None


def changed(settings: Struct, start: Struct) -> dict[str, Any]:
    """The values that differ from those of `start`, by `table.name`."""
    new, old = msgspec.to_builtins(settings), msgspec.to_builtins(start)
    return {
        f"{table}.{name}": value
        for table, values in new.items()
        for name, value in values.items()
        if name not in old[table] or old[table][name] != value
    }


def refuse_idle(changes: dict[str, Any], idle: dict[str, str]) -> None:
    """Refuse a change that could have no effect. `idle` has the reasons, by `table` or `table.name`."""
    for key in changes:
        table, _, name = key.partition(".")
        if why := idle.get(key) or idle.get(table):
            option = f" (--{_OPTIONS[key]})" if key in _OPTIONS else ""
            raise FumoError(f"`{name}` under [{table}]{option} can have no effect: {why}. Leave it out.")


def announce(changes: dict[str, Any], what: str = "the defaults") -> None:
    """A setting may come from an earlier run's file, long forgotten."""
    shown = [f"{key} = {json.dumps(value, default=str)}" for key, value in changes.items() if key not in _SECRETS]
    if shown:
        log.info(f"Settings that are not {what}: {', '.join(shown)}.")
