"""Everything that a store keeps as JSON. Changing the meaning or order of a field needs a new FORMAT."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Generic, Literal, TypeVar, get_args

import msgspec
from msgspec import Struct

from ..errors import DamagedStore, FumoError
from ..images.pairs import PairMeasures
from ..priors.boxes import BoxStatus
from ..priors.evidence import BoxQuery
from ..runtime.files import write_whole
from ..settings import MapSettings, ScorerIdentity, Shape, fingerprint

FORMAT = 2
RECORD_FILE = "zarr.json"
SCORE_BINS = 16
SIGNATURE_SIDE = 8

Record = TypeVar("Record")
Kind = Literal["images", "lowpass", "intensity", "extra"]  # What a store keeps apart, each in parts of its own.
Need = tuple[Kind, str]  # With the key that it is kept under.


class Row(Struct, array_like=True, gc=False):
    """One of very many: kept as a JSON array, and out of the garbage collector's way."""


class Root(Struct):
    scorer: ScorerIdentity
    maps: MapSettings
    scorer_fingerprint: str
    maps_fingerprint: str

    @classmethod
    def of(cls, scorer: ScorerIdentity, maps: MapSettings) -> "Root":
        return cls(scorer, maps, scorer.fingerprint, fingerprint(scorer.fingerprint, maps.essentials()))

    def folders(self) -> dict[Kind, str]:
        """Each is named after the settings that it depends on, so that a change of the others leaves it be."""
        maps = self.maps.essentials()
        size, levels = maps["size"], maps.pop("residual_levels")
        names = {"lowpass": f"{size}-{levels}", "intensity": fingerprint(self.scorer_fingerprint, maps)}
        return {kind: f"{kind}/{names.get(kind, size)}" for kind in get_args(Kind)}


class SampleRow(Row):
    """A sample, with its files as content hashes."""

    id: str
    source: int  # Its place in `Catalog.sources`.
    shape: Shape = (0, 0)  # Of the source photo, upright.
    mixed: str = ""
    target: str = ""
    reflection: str = ""
    prior: str = ""
    group: str = ""
    problem: str = ""  # Set where the files could not be listed; the hashes are then empty.
    cut_from: str = ""  # The hash and the signature of the photo that a synthetic pair's scene came from.
    extra: tuple[tuple[str, str], ...] = ()  # The name and the hash of each of the user's own maps.

    @property
    def pair(self) -> tuple[str, str]:
        return self.mixed, self.target

    @property
    def key(self) -> str:
        """What its maps and statistics depend on. Samples with one key share them."""
        return f"{self.mixed}/{self.target}/{self.prior}"

    @property
    def layers(self) -> list[str]:
        return [layer for layer in (self.target, self.reflection) if layer]

    @property
    def files(self) -> list[str]:
        return [one for one in (self.mixed, self.prior, *self.layers, *dict(self.extra).values()) if one]

    @property
    def needs(self) -> list[Need]:
        """All the arrays that make it complete."""
        images: list[Need] = [("images", one) for one in dict.fromkeys((self.mixed, *self.layers))]
        extra: list[Need] = [("extra", self.extra_key(content)) for _, content in self.extra]
        return [*images, ("lowpass", self.mixed), ("intensity", self.key), *extra]

    def extra_key(self, content: str) -> str:
        """One map may serve photos of several sizes."""
        return f"{content}/{self.shape[0]}x{self.shape[1]}"


class SourceRow(Row):
    origin: str
    prefix: str  # Put before its ids where they would collide with another source's.


class Catalog(Struct):
    sources: list[SourceRow] = []
    samples: list[SampleRow] = []
    repeats: list[SampleRow] = []  # Not listed, as `samples` has their pairs. One steps in if its twin goes.


class FileRow(Row):
    stamp: str  # Size and times; while they stand, the file is not hashed again.
    hash: str
    shape: Shape


class EvidenceRow(Row):
    mixed: str
    shape: Shape
    patch: int
    start: int  # Its first patch in the part's `logits`.
    queries_left: int
    box_query: BoxQuery | None


class Statistics(Row):
    mean_intensity: float
    lowest_score: float
    mean_score: float
    highest_score: float
    score_counts: bytes  # (SCORE_BINS,) <u4: its patches in equal bins over [1, 5].
    box_count: int
    box_status: BoxStatus
    signature: bytes  # (SIGNATURE_SIDE²,) u1: the photo in grey, for finding duplicates.
    target_signature: bytes = b""
    cells: bytes = b""  # (cells, 3) <f4: mean intensity, brightness and |mixed − target|, which is 0 without one.
    shift: tuple[float, float] | None = None  # The target's (x, y) offset in source pixels, if measurable.
    pair: PairMeasures | None = None  # Format 1 has none.


class ArrayIndex(Struct):
    """Of a part of one `Kind`, with an entry in each list for each image."""

    keys: list[str] = []
    shapes: list[Shape] = []
    checksums: list[int] = []
    statistics: list[Statistics] = []  # With the intensity only.


class MapRow(Row):
    key: str
    shape: Shape
    checksums: dict[str, int]  # By array.
    statistics: Statistics


class LayerRow(Row):
    hash: str
    shape: Shape
    checksum: int


class EvidenceIndex(Struct):
    checksum: int
    rows: list[EvidenceRow]


class MapIndex(Struct):
    """Of a format 1 part, which holds a sample's images and priors together."""

    rows: list[MapRow]
    layers: list[LayerRow]

    def by_array(self) -> dict[str, tuple[Kind, ArrayIndex]]:
        keys, shapes = [row.key for row in self.rows], [row.shape for row in self.rows]
        photos = [key.partition("/")[0] for key in keys]
        sums = {name: [row.checksums[name] for row in self.rows] for name in ("mixed", "lowpass", "intensity")}
        layers = ([getattr(row, field) for row in self.layers] for field in LayerRow.__struct_fields__)
        return {
            "mixed": ("images", ArrayIndex(photos, shapes, sums["mixed"])),
            "layers": ("images", ArrayIndex(*layers)),
            "lowpass": ("lowpass", ArrayIndex(photos, shapes, sums["lowpass"])),
            "intensity": ("intensity", ArrayIndex(keys, shapes, sums["intensity"], [r.statistics for r in self.rows])),
        }


class Marker(Struct, Generic[Record]):
    """A part's last file. The part counts once this exists."""

    sizes: dict[str, int]  # The bytes in each of its other files.
    index: Record


class _Attributes(Struct):
    fumo_format: int = 0
    fumo: msgspec.Raw = msgspec.Raw(b"null")  # Decoded only once the format is known.


class _Group(Struct):
    attributes: _Attributes = msgspec.field(default_factory=_Attributes)


def write_record(folder: Path, record: object = None) -> None:
    """Make `folder` a Zarr group with `record` among its attributes, in one step."""
    start = b'{"zarr_format":3,"node_type":"group","attributes":{"fumo_format":%d,"fumo":' % FORMAT
    write_whole(folder / RECORD_FILE, itertools.chain([start], _in_pieces(record), [b"}}"]), durable=True)


def _in_pieces(record: object) -> Iterator[bytes]:
    """Its JSON. The list of files is a job's largest record, and is written when memory is fullest."""
    if not isinstance(record, dict):
        yield msgspec.json.encode(record)
        return
    yield b"{"
    items, separator = iter(record.items()), b""
    while some := dict(itertools.islice(items, 1000)):
        yield separator + msgspec.json.encode(some)[1:-1]
        separator = b","
    yield b"}"


def read_record(folder: Path, kind: type[Record]) -> Record | None:
    """None if fumo has written no record there."""
    path = folder / RECORD_FILE
    try:
        attributes = msgspec.json.decode(path.read_bytes(), type=_Group).attributes
        if attributes.fumo_format > FORMAT:
            raise FumoError(
                f"{folder} has store format {attributes.fumo_format}, and this fumo reads up to format "
                f"{FORMAT}. Upgrade fumo."
            )
        return msgspec.json.decode(attributes.fumo, type=kind) if attributes.fumo_format else None
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise DamagedStore(f"{path} is damaged: {error}.") from None
