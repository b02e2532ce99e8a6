"""`remove`: reflections out of every photo in some sources, into a folder."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from fumo_priors.decoder import Picture
from fumo_priors.errors import BadInput, FumoError
from fumo_priors.evidence import Evidence
from fumo_priors.files import claim_folder, exists, local_output, sole_writer, write_whole
from fumo_priors.images import decode, fit_short_side, open_picture, resize
from fumo_priors.manifest import Entry
from fumo_priors.metadata import png_like
from fumo_priors.progress import progress_bar
from fumo_priors.scan import scan
from fumo_priors.score_job import Photo, score_apart
from fumo_priors.settings import Backend, Layer, fingerprint, refuse_idle
from fumo_priors.sources import Source, read_sources, unread_in
from fumo_priors.store.arrays import read_evidence
from fumo_priors.store.catalog import distinct_prefixes
from fumo_priors.store.contents import Contents
from fumo_priors.store.reader import Sample, open_store
from fumo_priors.store.records import SampleRow

from .augment import Example
from .carry import carry
from .inference import Prepared, to_uint8
from .naming import Marks, output_stems
from .remover import Remover, check_strength

_RECORD = "remove.json"
_EVIDENCE_STORE = ".evidence.zarr"
_COMPARISON_SHORT_SIDE = 768
_SCORING_TABLES = ("scorer", "run", "server", "transformers", "vllm")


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
    marks: Marks

    def leave_only_pending(self, overwrite: bool) -> None:
        """Drop the files that are done. Refuse if any other is in the way."""
        for name, file in list(self.files.items()):
            if not exists(file):
                continue
            if (found := Marks.read(file)) == self.marks:
                del self.files[name]
            elif not overwrite:
                other = "was made from other priors" if found.photo == self.marks.photo else "is another photo's result"
                what = other if found.photo else "has been edited, or is not fumo's"
                raise BadInput(f"{file} {what}; give --overwrite to replace it, or name another folder")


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
    overwrite: bool = False,
) -> RemovalResult:
    """Write `output/<relative name>.png` for each photo, with the run `model`, or continue doing so.

    The arguments are the command's options (docs/removal.md). A `Remover` as `model` brings its own `size`,
    `backend`, `server`, `config` and `precision`.
    """
    check_strength(strength)
    folder = local_output(output)
    if not isinstance(remover := model, Remover):
        remover = Remover(remover, size=size, backend=backend, server=server, config=config, precision=precision)
    elif size or backend or server or config or precision != "auto":
        raise FumoError("A `Remover` brings its own size, backend, server, config and precision. Give them to it.")
    if coarse and remover.description.kind != "refine":
        raise FumoError(
            f"--coarse saves the first stage of a refine run, and this is a {remover.description.kind} run."
        )
    if priors and not remover.needs_priors:
        raise FumoError(f"--priors can have no effect: a {remover.description.kind} run reads no priors. Leave it out.")
    if priors:
        refuse_idle(remover.changes, dict.fromkeys(_SCORING_TABLES, "with --priors nothing is scored"))
    given = open_store(priors).contents if priors else None
    if given and given.root.scorer_fingerprint != remover.description.stores[0]["scorer"]:
        ours, theirs = remover.description.scorer.settings.model, given.root.scorer.settings.model
        raise FumoError(f"{priors} is from another scorer ({theirs}) than the run was trained with ({ours}).")
    rows, paths, failures = _list_photos(sources, folder)
    settings = {"weights": remover.weights_hash, "strength": strength, "maps": fingerprint(remover.settings.maps)}
    claim_folder(folder, _RECORD, {"format": 1} | settings)

    with sole_writer(folder):
        extras = [name for name, wanted in (("coarse", coarse), ("compare", compare)) if wanted]
        job = _Job(remover, strength, given)
        results, pending = {}, []
        for row, stem in zip(rows, output_stems([row.id for row in rows]), strict=True):
            results[row.id] = folder / f"{stem}.png"
            files = {"result": results[row.id]} | {name: folder / f"{stem}.{name}.png" for name in extras}
            task = _Task(row, paths[row.id], files, Marks(fingerprint(settings, job.source_of(row)), row.mixed))
            try:
                if row.problem:
                    raise BadInput(row.problem)
                task.leave_only_pending(overwrite)
                pending += [task] if task.files else []
            except BadInput as error:
                failures[row.id] = str(error)
        if pending and remover.needs_priors and not given:
            failures |= job.score(pending, folder / _EVIDENCE_STORE)
        failures |= job.run([task for task in pending if task.row.id not in failures])
    outputs = {name: file for name, file in results.items() if name not in failures}
    return RemovalResult(outputs, sum(task.row.id in outputs for task in pending), failures)


def _list_photos(
    sources: Source | Sequence[Source], output: Path
) -> tuple[list[SampleRow], dict[str, str], dict[str, str]]:
    """The mixed images with ids that are distinct across the sources, their paths by id, and the unread photos."""
    listings = read_sources(sources, "all", skip=output)
    for listing in listings:
        if inside := [entry.mixed for entry in listing.entries if Path(entry.mixed).resolve().is_relative_to(output)]:
            raise FumoError(f"{inside[0]} lies in the output folder, where it could be overwritten. Name another.")
        listing.entries = [Entry(entry.id, entry.mixed) for entry in listing.entries]
    listed = scan(listings, {}, with_priors=False)[0]
    prefixes = distinct_prefixes({origin: [row.id for row in rows] for origin, rows in listed.items()}, {}, listed)
    rows = [replace(row, id=prefixes[origin] + row.id) for origin, some in listed.items() for row in some]
    entries = (entry for listing in listings for entry in listing.entries)
    return rows, {row.id: entry.mixed for row, entry in zip(rows, entries, strict=True)}, unread_in(listings)


class _Job:
    def __init__(self, remover: Remover, strength: float, priors: Contents | None) -> None:
        self.remover, self.strength, self.priors = remover, strength, priors
        self.evidence = priors.evidence if priors else {}
        self.imported = {row.mixed: row for row in priors.complete} if priors and priors.is_imported else {}

    def source_of(self, row: SampleRow) -> str:
        return self.imported.get(row.mixed, row).key

    def score(self, tasks: list[_Task], store: Path) -> dict[str, str]:
        """Score everything first, so that the scorer is gone before the models load. Gives the failures."""
        remover = self.remover
        photos = [Photo(task.row.mixed, task.path, task.row.shape) for task in tasks]
        self.evidence, causes = score_apart(photos, store, remover.identity, remover.settings, remover.file.parent)
        return {task.row.id: causes[task.row.mixed] for task in tasks if task.row.mixed in causes}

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
                    original, prepared = current.result()
                except BadInput as error:
                    failures[task.row.id] = str(error)
                    continue
                outputs = self.remover.restore(prepared)
                if writing:
                    writing.result()
                writing = writer.submit(self._write, task, original, prepared, outputs)
            if writing:
                writing.result()
        return failures

    def _read(self, task: _Task) -> tuple[Picture, Prepared]:
        prior = self._prior(task.row) if self.remover.needs_priors else None
        original = open_picture(task.path, task.row.mixed)
        return original, self.remover.prepare(decode(original), prior)

    def _prior(self, row: SampleRow) -> Evidence | np.ndarray:
        if self.priors and row.mixed in self.imported:
            return Sample(self.priors, self.imported[row.mixed]).intensity
        if self.priors and (self.priors.is_imported or not self.priors.is_scored(row)):
            raise BadInput(f"{self.priors.path} has no priors for it; run `fumo precompute` on it first")
        return read_evidence(self.evidence[row.mixed])

    def _write(self, task: _Task, original: Picture, prepared: Prepared, outputs: Example) -> None:
        pictures: Example = {
            name: carry(prepared.photo, prepared.working, outputs[name], self.strength)
            for name in ("result", "coarse")
            if name in task.files or name == "result"
        }
        if "compare" in task.files:
            shape = task.row.shape
            size = fit_short_side(shape, min(*shape, _COMPARISON_SHORT_SIDE))
            estimates = [to_uint8(outputs[name]) for name in ("reflection", "mask") if name in outputs]
            panels = [prepared.photo, pictures["result"], *estimates]
            pictures["compare"] = np.hstack([resize(np.ascontiguousarray(panel), size) for panel in panels])
        for name, file in task.files.items():
            write_whole(file, png_like(original, pictures[name], task.marks.as_text()))
