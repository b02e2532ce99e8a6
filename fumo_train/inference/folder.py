"""`remove`: reflections out of every photo in some sources, into a folder."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fumo_priors import FumoError
from fumo_priors.interface import (
    Backend,
    BadInput,
    Picture,
    Tables,
    claim_folder,
    decode,
    exists,
    fingerprint,
    fit_short_side,
    jpeg_like,
    local_output,
    open_picture,
    png_like,
    progress_bar,
    read_extra,
    resize,
    sole_writer,
    write_whole,
)
from fumo_priors.interface.datasets import Photo, Source, list_photos
from fumo_priors.interface.models import StoredPriors

from ..data.augment import Example
from .naming import Marks, output_stems
from .remover import Remover, check_strength
from .restore import Prepared, at_full_size, estimates

_RECORD = "remove.json"
_EVIDENCE_STORE = ".evidence.zarr"
_COMPARISON_SHORT_SIDE = 768
_SUFFIXES = {"png": ".png", "jpeg": ".jpg"}


@dataclass
class RemovalResult:
    outputs: dict[str, Path]  # By id.
    made: int  # By this run.
    failures: dict[str, str]


@dataclass
class _Task:
    photo: Photo
    files: dict[str, Path]  # `result`, and the extras that were asked for.
    marks: Marks

    def is_pending(self, overwrite: bool) -> bool:
        """Drops the files that are done, and refuses if any other is in the way."""
        for name, file in list(self.files.items()):
            if not exists(file):
                continue
            if (found := Marks.read(file)) == self.marks:
                del self.files[name]
            elif not overwrite:
                other = "was made from other priors" if found.photo == self.marks.photo else "is another photo's result"
                what = other if found.photo else "has been edited, or is not fumo's"
                raise BadInput(f"{file} {what}; give --overwrite to replace it, or name another folder")
        return bool(self.files)


def remove(
    sources: Source | Sequence[Source],
    model: str | Path | Remover | None = None,
    output: str | Path | None = None,
    *,
    format: str = "png",
    priors: str | Path | None = None,
    strength: float = 1.0,
    coarse: bool = False,
    compare: bool = False,
    size: int | str | None = None,
    backend: Backend | None = None,
    server: str | Sequence[str] | None = None,
    config: str | Path | Tables | None = None,
    precision: str = "auto",
    overwrite: bool = False,
    plugin: str | Path | None = None,
    scorer: str | Path | None = None,
) -> RemovalResult:
    """Write `output/<relative name>.png` or `.jpg` for each photo, with `model` as `Remover` takes it, or
    continue doing so.

    The arguments are the command's options (docs/removal.md). A `Remover` as `model` brings its own `size`,
    `backend`, `server`, `config` and `precision`.
    """
    check_strength(strength)
    if output is None:
        raise FumoError("Name the folder for the results, as in `remove(photos, output=FOLDER)`.")
    if format not in _SUFFIXES:
        raise FumoError(f"--format takes png or jpeg, not {format!r}.")
    folder, suffix = local_output(output), _SUFFIXES[format]
    if not isinstance(remover := model, Remover):
        remover = Remover(
            remover,
            size=size,
            backend=backend,
            server=server,
            config=config,
            precision=precision,
            plugin=plugin,
            scorer=scorer,
        )
    elif size or backend or server or config or plugin or scorer or precision != "auto":
        raise FumoError("A `Remover` brings its own size, backend, server, config, precision, plugin and scorer.")
    if coarse and not remover.method_type.first_stage:
        raise FumoError(f"--coarse saves a first stage, which a {remover.description.kind} run does not have.")
    if priors and not remover.needs_priors:
        raise FumoError(f"--priors can have no effect: a {remover.description.kind} run reads no priors. Leave it out.")
    stored = remover.scorer.take_from(priors) if priors else None
    photos, failures = list_photos(sources, folder, clean=False, extra=remover.method_type.extra())
    if inside := [photo.path for photo in photos if Path(photo.path).resolve().is_relative_to(folder)]:
        raise FumoError(f"{inside[0]} lies in the output folder, where it could be overwritten. Name another.")
    maps = "published" if remover.as_published else fingerprint(remover.scorer.settings.maps.essentials())
    settings = {"weights": remover.weights.hash, "strength": strength, "maps": maps}
    settings |= {} if format == "png" else {"files": format}
    variant = remover.scorer.variant_of(stored) if remover.needs_priors else None
    claim_folder(folder, _RECORD, {"format": 1} | settings)

    with sole_writer(folder):
        extras = [name for name, wanted in (("coarse", coarse), ("compare", compare)) if wanted]
        results, pending = {}, []
        for photo, stem in zip(photos, output_stems([photo.id for photo in photos]), strict=True):
            results[photo.id] = folder / f"{stem}{suffix}"
            files = {"result": results[photo.id]} | {name: folder / f"{stem}.{name}{suffix}" for name in extras}
            made_from = (stored and stored.key(photo.hash)) or f"{photo.hash}//"
            made_from += "".join(f"/{content}" for _, _, content in photo.extra)
            task = _Task(photo, files, Marks(fingerprint(settings, made_from, *filter(None, [variant])), photo.hash))
            try:
                if photo.hash and task.is_pending(overwrite):
                    pending.append(task)
            except BadInput as error:
                failures[photo.id] = str(error)
        if pending and remover.needs_priors and not stored:  # All first, so the scorer is gone before the models load.
            stored, causes = remover.scorer.score_files([task.photo for task in pending], folder / _EVIDENCE_STORE)
            failures |= causes
        failures |= _Job(remover, strength, stored).run([task for task in pending if task.photo.id not in failures])
    outputs = {name: file for name, file in results.items() if name not in failures}
    return RemovalResult(outputs, sum(task.photo.id in outputs for task in pending), failures)


@dataclass
class _Job:
    remover: Remover
    strength: float
    priors: StoredPriors | None

    def run(self, tasks: list[_Task]) -> dict[str, str]:
        """The model works on one photo while the next is read and the last is written. Gives the failures."""
        failures: dict[str, str] = {}
        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            reading = reader.submit(self._read, tasks[0]) if tasks else None
            writing: Future[dict[str, str]] | None = None
            for number, task in enumerate(progress_bar("Removing", len(tasks), over=tasks), 1):
                assert reading
                current, reading = reading, reader.submit(self._read, tasks[number]) if number < len(tasks) else None
                try:
                    original, prepared = current.result()
                except BadInput as error:
                    failures[task.photo.id] = str(error)
                    continue
                outputs = self.remover.restore(prepared)
                failures |= writing.result() if writing else {}
                writing = writer.submit(self._write, task, original, prepared, outputs)
            failures |= writing.result() if writing else {}
        return failures

    def _read(self, task: _Task) -> tuple[Picture, Prepared]:
        prior = self.priors[task.photo.hash] if self.priors else None
        original = open_picture(task.photo.path, task.photo.hash)
        shape = task.photo.shape
        extra = {name: read_extra(path, content, shape, shape) for name, path, content in task.photo.extra}
        return original, self.remover.prepare(decode(original), prior, extra)

    def _write(self, task: _Task, original: Picture, prepared: Prepared, outputs: Example) -> dict[str, str]:
        pictures: Example = {
            name: at_full_size(prepared, outputs, self.strength, name)
            for name in ("result", "coarse")
            if name in task.files or name == "result"
        }
        if "compare" in task.files:
            shape = task.photo.shape
            size = fit_short_side(shape, min(*shape, _COMPARISON_SHORT_SIDE))
            panels = [prepared.photo, pictures["result"], *estimates(outputs, "coarse").values()]
            pictures["compare"] = np.hstack([resize(np.ascontiguousarray(panel), size) for panel in panels])
        for name, file in task.files.items():
            like = png_like if file.suffix == ".png" else jpeg_like
            try:
                write_whole(file, like(original, pictures[name], task.marks.as_text(), name != "compare"))
            except BadInput as error:
                return {task.photo.id: str(error)}
        return {}
