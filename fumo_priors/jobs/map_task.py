"""Making one part of the store from source files and evidence. This is what runs on a worker."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import BadInput, FumoError
from ..images.pixels import read_image, resize
from ..priors.boxes import BoxStatus
from ..priors.imported import patch_scores, read_prior
from ..priors.intensity import intensity_map, to_levels
from ..priors.patches import expected_scores
from ..priors.residual import lowpass
from ..settings import Shape
from ..store.arrays import checksum, read_evidence, write_part
from ..store.contents import failure_key
from ..store.records import EvidenceRow, LayerRow, MapIndex, MapRow, Root, SampleRow, Statistics
from ..store.snapshot import Located
from ..store.statistics import measure


@dataclass(slots=True)
class MapWork:
    sample: SampleRow
    size: Shape  # In the store.
    paths: dict[str, str]  # Of its files, by their hashes.
    evidence: Located[EvidenceRow] | None  # None where the intensity is imported.
    new_layers: list[str]  # The layers that this sample is the one to store.


def make_part(folder: Path, writer: str, root: Root, batch: list[MapWork]) -> dict[str, str]:
    """Commit one part with all of `batch` that can be made. Gives the others' causes, by `failure_key`."""
    if not folder.is_dir():
        raise FumoError(f"A worker cannot see {folder}. The store and the photos must be on a shared disk.")
    padded = tuple(np.max([work.size for work in batch], axis=0))
    arrays = {
        "mixed": np.zeros((len(batch), *padded, 3), np.uint8),
        "lowpass": np.zeros((len(batch), *padded, 3), np.uint8),
        "intensity": np.zeros((len(batch), *padded), np.uint8),
        "layers": np.zeros((sum(len(work.new_layers) for work in batch), *padded, 3), np.uint8),
    }
    index, causes = MapIndex([], []), {}

    def put(name: str, place: int, image: np.ndarray) -> int:
        arrays[name][place, : image.shape[0], : image.shape[1]] = image
        return checksum(image)

    # Frames of one scene come in a row, and share their target.
    read_layer = functools.lru_cache(maxsize=2)(read_image)
    for work in batch:
        # Other samples count on these layers, even if this one fails.
        for layer in work.new_layers:
            try:
                image = read_layer(work.paths[layer], layer, work.size)
                index.layers.append(LayerRow(layer, work.size, put("layers", len(index.layers), image)))
            except BadInput as error:
                causes[failure_key(work.sample)] = causes[layer] = str(error)
        try:
            target_hash = work.sample.target
            target = read_layer(work.paths[target_hash], target_hash, work.size) if target_hash else None
            maps, statistics = _make_maps(work, target, root)
        except BadInput as error:
            causes[failure_key(work.sample)] = str(error)
            continue
        checksums = {name: put(name, len(index.rows), image) for name, image in maps.items()}
        index.rows.append(MapRow(work.sample.key, work.size, checksums, statistics))

    if index.rows or index.layers:
        filled = {name: len(index.layers if name == "layers" else index.rows) for name in arrays}
        write_part(folder, writer, {name: array[: filled[name]] for name, array in arrays.items()}, index)
    return causes


def _make_maps(work: MapWork, target: np.ndarray | None, root: Root) -> tuple[dict[str, np.ndarray], Statistics]:
    sample = work.sample
    photo = read_image(work.paths[sample.mixed], sample.mixed, min(work.size, sample.shape))
    mixed = resize(photo, work.size)
    boxes: tuple[np.ndarray, BoxStatus]
    if work.evidence:
        evidence = read_evidence(work.evidence)
        intensity = intensity_map(photo, evidence, root.maps, work.size)
        scores, boxes = expected_scores(evidence.logits, root.maps.temperature), evidence.boxes()
    else:
        intensity = read_prior(work.paths[sample.prior], sample.prior, sample.shape, work.size)
        scores = patch_scores(intensity, sample.shape, root.scorer.settings, root.maps)
        boxes = (np.empty((0, 4)), "not asked")
    maps = {"mixed": mixed, "lowpass": lowpass(mixed, root.maps.residual_levels), "intensity": to_levels(intensity)}
    return maps, measure(mixed, target, maps["intensity"], scores, boxes, sample.shape)
