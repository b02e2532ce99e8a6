"""Making and committing what a batch of samples lacks. This is what runs on a worker."""

import functools
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import BadInput, DamagedStore, FumoError
from ..images.pixels import decode, open_picture
from ..priors.boxes import BoxStatus
from ..priors.extra import read_extra
from ..priors.imported import patch_scores, read_prior
from ..priors.intensity import stored_intensity, to_levels
from ..priors.patches import expected_scores
from ..priors.residual import lowpass
from ..settings import Shape
from ..store.arrays import read_evidence, read_stored, write_images
from ..store.records import Kind, Need, Root, SampleRow, Statistics
from ..store.snapshot import Located, Snapshot
from ..store.statistics import measure


@dataclass(slots=True)
class MapWork:
    sample: SampleRow
    size: Shape  # In the store.
    paths: dict[str, str]  # Of its files, by their hashes.
    evidence: Located | None  # None where the intensity is imported.
    needs: list[Need]  # What this sample is the one to store.
    parts: dict[str, Path]  # Those that already hold its images, by the images' hashes.


def make_parts(store: Path, writer: str, root: Root, batch: list[MapWork]) -> dict[Need, str]:
    """Commit all that `batch` needs and that can be made, in a part for each kind. Gives the causes for the rest."""
    if not store.is_dir():
        raise FumoError(f"A worker cannot see {store}. The store and the photos must be on a shared disk.")
    maker, causes = _Maker(Snapshot(store, root)), {}
    made: dict[Kind, dict[str, np.ndarray]] = defaultdict(dict)
    for work in batch:
        for kind, key in work.needs:  # Each by itself, as other samples may count on it even if this one fails.
            try:
                made[kind][key] = maker.make(work, kind, key)
            except BadInput as error:
                causes[kind, key] = str(error)
    for kind, folder in maker.store.folders.items():
        write_images(folder, writer, made[kind], maker.statistics if kind == "intensity" else [])
    return causes


class _Maker:
    def __init__(self, store: Snapshot) -> None:
        self.store, self.root = store, store.root
        self.statistics: list[Statistics] = []  # Of each intensity, in order.
        self._stacks = functools.lru_cache(maxsize=4)(store.read_stacks)
        self._images = functools.lru_cache(maxsize=4)(self._read)  # Frames of one scene come in a row.

    def make(self, work: MapWork, kind: Kind, key: str) -> np.ndarray:
        if kind == "extra":
            content = key.partition("/")[0]
            return read_extra(work.paths[content], content, work.sample.shape, work.size)
        if kind == "intensity":
            return self._intensity(work)
        image = self._image(work, key)
        return image if kind == "images" else lowpass(image, self.root.maps.residual_levels)

    def _image(self, work: MapWork, content: str) -> np.ndarray:
        return self._images(content, work.paths[content], work.parts.get(content), work.size)

    def _read(self, content: str, path: str, part: Path | None, size: Shape) -> np.ndarray:
        for stack in self._stacks(part) if part else []:
            if stack.kind == "images" and content in stack.index.keys:
                with suppress(DamagedStore):  # `--verify` mends that.
                    return read_stored(stack.stored(stack.index.keys.index(content)))
        return decode(open_picture(path, content), size, quickly=True)

    def _intensity(self, work: MapWork) -> np.ndarray:
        sample, maps = work.sample, self.root.maps
        mixed, target = self._image(work, sample.mixed), self._image(work, sample.target) if sample.target else None
        boxes: tuple[np.ndarray, BoxStatus]
        if work.evidence:
            evidence = read_evidence(work.evidence)
            intensity = stored_intensity(mixed, evidence, maps)
            scores, boxes = expected_scores(evidence.logits, maps.temperature), evidence.boxes()
        else:
            imported = read_prior(work.paths[sample.prior], sample.prior, sample.shape, work.size)
            scores = patch_scores(imported, sample.shape, self.root.scorer.settings, maps)
            intensity, boxes = to_levels(imported), (np.empty((0, 4)), "not asked")
        self.statistics.append(measure(mixed, target, intensity, scores, boxes, sample.shape))
        return intensity
