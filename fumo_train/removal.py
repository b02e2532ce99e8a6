"""`remove`: reflections out of every photo in some sources, into a folder."""

import io
import shutil
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from fumo_priors.errors import BadInput, FumoError
from fumo_priors.evidence import Evidence
from fumo_priors.files import claim_folder, local_output, sole_writer, write_whole
from fumo_priors.images import colour_profile, fit_short_side, read_image, resize
from fumo_priors.manifest import Entry, Listing
from fumo_priors.pipeline import fill_store
from fumo_priors.progress import progress_bar
from fumo_priors.scan import scan
from fumo_priors.settings import LIGHT, Backend, Layer, fingerprint
from fumo_priors.sources import Source, read_sources
from fumo_priors.store.arrays import read_evidence
from fumo_priors.store.catalog import merge
from fumo_priors.store.contents import Contents
from fumo_priors.store.reader import Sample, open_store
from fumo_priors.store.records import Catalog, SampleRow
from fumo_priors.weights import KEPT_HEAD

from .augment import Example
from .carry import carry
from .inference import to_uint8
from .naming import output_stems
from .remover import Prepared, Remover, check_strength

_RECORD = "remove.json"
_EVIDENCE_STORE = ".evidence.zarr"
_COMPARISON_SHORT_SIDE = 768


@dataclass
class RemovalResult:
    outputs: dict[str, Path]  # By id.
    made: int  # By this run.
    failures: dict[str, str]


@dataclass
class _Task:
    row: SampleRow
    path: str
    files: dict[str, Path]  # `result`, and the extras that were asked for.
    stamp: str  # Written into each file, to show what it was made from.

    @property
    def origin(self) -> str:
        """The photo's place and content, hashed so that a shared result gives no path away."""
        return f"{fingerprint(self.path)} {self.row.mixed}"

    def is_another_photos(self, marks: dict[Any, Any]) -> bool:
        """An edited photo keeps its place, and a moved one its content."""
        return "fumo-origin" in marks and not set(marks["fumo-origin"].split()) & set(self.origin.split())


def remove(
    sources: Source | Sequence[Source],
    model: str | Path | Remover,
    output: str | Path,
    *,
    priors: str | Path | None = None,
    strength: float = 1.0,
    coarse: bool = False,
    compare: bool = False,
    size: int | str | None = None,
    backend: Backend | None = None,
    server: str | Sequence[str] | None = None,
    config: str | Path | Layer | None = None,
    precision: str = "auto",
) -> RemovalResult:
    """Write `output/<relative name>.png` for each photo, with the run `model`, or continue doing so.

    The arguments are the command's options (docs/removal.md). A `Remover` as `model` brings its own `size`,
    `backend`, `server`, `config` and `precision`.
    """
    check_strength(strength)
    folder = local_output(output)
    if not isinstance(remover := model, Remover):
        remover = Remover(remover, size=size, backend=backend, server=server, config=config, precision=precision)
    if coarse and remover.description.kind != "refine":
        raise FumoError(
            f"--coarse saves the first stage of a refine run, and this is a {remover.description.kind} run."
        )
    given = open_store(priors).contents if priors and remover.needs_priors else None
    if given and given.root.scorer_fingerprint != remover.description.stores[0]["scorer"]:
        ours, theirs = remover.description.scorer.settings.model, given.root.scorer.settings.model
        raise FumoError(f"{priors} is from another scorer ({theirs}) than the run was trained with ({ours}).")
    rows, paths = _list_photos(sources, folder)
    settings = {"weights": remover.weights_hash, "strength": strength, "maps": fingerprint(remover.settings.maps)}
    claim_folder(folder, _RECORD, {"format": 1} | settings)

    with sole_writer(folder):
        extras = [name for name, wanted in (("coarse", coarse), ("compare", compare)) if wanted]
        failures = {row.id: row.problem for row in rows if row.problem}
        job = _Job(remover, strength, given)
        tasks = []
        for row, stem in zip(rows, output_stems([row.id for row in rows]), strict=True):
            if not row.problem:
                files = {"result": folder / f"{stem}.png"} | {name: folder / f"{stem}.{name}.png" for name in extras}
                tasks.append(_Task(row, paths[row.id], files, fingerprint(settings, job.source_of(row))))
        pending = []
        for task in tasks:
            marks = [_marks_of(file) for file in task.files.values()]
            if any(task.is_another_photos(one) for one in marks):
                failures[task.row.id] = f"{task.files['result']} is another photo's result; name another folder"
            elif any(one.get("fumo") != task.stamp for one in marks):
                pending.append(task)
        if pending and remover.needs_priors and not given:
            failures |= job.score(pending, folder / _EVIDENCE_STORE)
        failures |= job.run([task for task in pending if task.row.id not in failures])
    outputs = {task.row.id: task.files["result"] for task in tasks if task.row.id not in failures}
    return RemovalResult(outputs, sum(task.row.id in outputs for task in pending), failures)


def _list_photos(sources: Source | Sequence[Source], output: Path) -> tuple[list[SampleRow], dict[str, str]]:
    """The mixed images with ids that are distinct across the sources, and their paths by id."""
    listings = read_sources(sources, skip=output)
    for listing in listings:
        if inside := [entry.mixed for entry in listing.entries if Path(entry.mixed).resolve().is_relative_to(output)]:
            raise FumoError(f"{inside[0]} lies in the output folder, where it could be overwritten. Name another.")
        listing.entries = [Entry(entry.id, entry.mixed) for entry in listing.entries]
    rows = merge(Catalog(), scan(listings, {}, with_priors=False)[0])[1]
    entries = (entry for listing in listings for entry in listing.entries)
    return rows, {row.id: entry.mixed for row, entry in zip(rows, entries, strict=True)}


def _marks_of(file: Path) -> dict[Any, Any]:
    try:
        with Image.open(file, formats=["PNG"]) as image:
            return image.info
    except OSError:
        return {}


class _Job:
    def __init__(self, remover: Remover, strength: float, priors: Contents | None) -> None:
        self.remover, self.strength, self.priors = remover, strength, priors
        self.imported = {row.mixed: row for row in priors.complete} if priors and priors.is_imported else {}

    def source_of(self, row: SampleRow) -> str:
        return self.imported.get(row.mixed, row).key

    def score(self, tasks: list[_Task], store: Path) -> dict[str, str]:
        """Score everything first, so that the scorer is gone before the models load. Gives the failures."""
        remover = self.remover
        listing = Listing(str(store.parent), [Entry(task.row.id, task.path) for task in tasks])
        head = remover.file.with_name(KEPT_HEAD) if remover.identity.family == LIGHT else None
        shutil.rmtree(store / "catalog", ignore_errors=True)  # Only its evidence is of use to a later run.
        failures = fill_store(store, [listing], remover.identity, head, remover.settings, only="scores").failures
        self.priors = Contents(store)
        return failures

    def run(self, tasks: list[_Task]) -> dict[str, str]:
        """The model works on one photo while the next is read and the last is written. Gives the failures."""
        failures = {}
        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            reading = reader.submit(self._read, tasks[0]) if tasks else None
            writing: Future[None] | None = None
            for number, task in enumerate(progress_bar("Removing", len(tasks), over=tasks), 1):
                assert reading
                current, reading = reading, reader.submit(self._read, tasks[number]) if number < len(tasks) else None
                try:
                    prepared = current.result()
                except BadInput as error:
                    failures[task.row.id] = str(error)
                    continue
                outputs = self.remover.restore(prepared)
                if writing:
                    writing.result()
                writing = writer.submit(self._write, task, prepared, outputs)
            if writing:
                writing.result()
        return failures

    def _read(self, task: _Task) -> Prepared:
        prior = self._prior(task.row) if self.priors else None
        return self.remover.prepare(read_image(task.path, task.row.mixed), prior)

    def _prior(self, row: SampleRow) -> Evidence | np.ndarray:
        assert self.priors
        if row.mixed in self.imported:
            return Sample(self.priors, self.imported[row.mixed]).intensity
        if self.priors.is_imported or not self.priors.is_scored(row):
            raise BadInput(f"{self.priors.path} has no priors for it; run `fumo precompute` on it first")
        return read_evidence(self.priors.evidence[row.mixed])

    def _write(self, task: _Task, prepared: Prepared, outputs: Example) -> None:
        profile, stamp = colour_profile(task.path), PngImagePlugin.PngInfo()
        stamp.add_text("fumo", task.stamp)
        stamp.add_text("fumo-origin", task.origin)
        pictures: Example = {
            name: carry(prepared.photo, prepared.working, outputs[name], self.strength)
            for name in ("result", "coarse")
            if name in task.files
        }
        if "compare" in task.files:
            shape = task.row.shape
            size = fit_short_side(shape, min(*shape, _COMPARISON_SHORT_SIDE))
            estimates = [to_uint8(outputs[name]) for name in ("reflection", "mask") if name in outputs]
            panels = [prepared.photo, pictures["result"], *estimates]
            pictures["compare"] = np.hstack([resize(np.ascontiguousarray(panel), size) for panel in panels])
        for name, picture in pictures.items():
            file = io.BytesIO()
            Image.fromarray(picture).save(file, "PNG", compress_level=1, icc_profile=profile, pnginfo=stamp)
            write_whole(task.files[name], file.getvalue())
