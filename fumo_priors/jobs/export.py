"""`export_store`: priors as the FUMO authors' scripts read them."""

import io
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from ..errors import BadInput, FumoError
from ..images.pixels import content_hash, decode, encode, open_picture, read_image
from ..priors.imported import read_prior
from ..priors.intensity import intensity_map, require_guided_filter
from ..runtime.files import claim_folder, local_output, write_whole
from ..runtime.progress import progress_bar
from ..runtime.threads import thread_count
from ..settings import fingerprint
from ..store.contents import SourceFiles
from ..store.reader import Store, open_store
from ..store.records import SampleRow

PROMPT = "remove glass reflection"
_RECORD = "export.json"


@dataclass
class ExportResult:
    manifest: Path
    exported: int
    paired: int
    failures: dict[str, str]  # The cause, by id.


def export_store(store: str | Path, output: str | Path, *, workers: int | None = None) -> ExportResult:
    """Write a float32 `.npy` intensity at source size for each sample, and `priors.jsonl` that lists them.

    The maps are filtered anew from the evidence and the source photos, which must be where `precompute` last
    saw them. Images that the authors' scripts would read differently, such as HEIC or turned by EXIF, are
    copied as upright PNG.
    """
    require_guided_filter()
    opened, folder = open_store(store), local_output(output)
    if not opened.ids:
        raise FumoError(f"{store} has no complete sample to export.")
    record, manifest = claim_folder(folder, _RECORD, {"format": 1}), folder / "priors.jsonl"
    if manifest.exists() and "manifests" in record and content_hash(manifest.read_bytes()) not in record["manifests"]:
        raise FumoError(f"{manifest} has been edited, and would be written anew. Give it another name first.")
    exporter = _Exporter(opened, folder)
    rows = opened.contents.complete
    with ThreadPoolExecutor(thread_count(workers)) as pool:
        results = list(progress_bar("Exporting", len(rows), over=pool.map(exporter.export, rows)))

    lines = [result for result in results if isinstance(result, dict)]
    content = msgspec.json.Encoder().encode_lines(lines)
    record["manifests"] = sorted({*record.get("manifests", []), content_hash(content)})
    write_whole(folder / _RECORD, msgspec.json.encode(record))
    write_whole(manifest, content)
    causes = opened.failures
    failures = {
        row.id: causes.get(row.id, "it is still pending")
        for row in opened.contents.catalog.samples
        if row.id not in opened
    }
    failures |= {row.id: result for row, result in zip(rows, results, strict=True) if isinstance(result, str)}
    return ExportResult(manifest, len(lines), sum("image" in line for line in lines), failures)


class _Exporter:
    def __init__(self, store: Store, folder: Path) -> None:
        self.store, self.folder = store, folder
        self._source = SourceFiles(store.path).find

    def export(self, row: SampleRow) -> dict[str, str] | str:
        """The sample's line, or the cause of its failure."""
        try:
            line = {"id": row.id, "conditioning_image": self._image(row.mixed, row.id)}
            line |= {"image": self._image(row.target, row.id)} if row.target else {}
            return line | {"prior": self._prior(row), "text": PROMPT} | ({"group": row.group} if row.group else {})
        except BadInput as error:
            return str(error)

    def _prior(self, row: SampleRow) -> str:
        # Named after what it was made from, so that a rerun can keep it and can never keep a stale one.
        stem = re.sub(r"[^\w.-]+", "_", row.id.rpartition(".")[0] or row.id).lstrip(".")[-50:]
        path = self.folder / "priors" / f"{stem}-{fingerprint(self.store.maps_fingerprint, row.key)}.npy"
        if not path.exists():
            if evidence := self.store[row.id].evidence:
                prior = intensity_map(read_image(self._source(row.mixed), row.mixed), evidence, self.store.maps)
            else:
                prior = read_prior(self._source(row.prior), row.prior, row.shape, row.shape)
            file = io.BytesIO()
            np.save(file, prior)
            write_whole(path, file.getvalue())
        return str(path)

    def _image(self, content: str, sample_id: str) -> str:
        source = self._source(content, sample_id)
        picture = open_picture(source, content)
        if picture.is_plain:
            return source
        copy = self.folder / "images" / f"{content}.png"
        if not copy.exists():
            write_whole(copy, encode(decode(picture)))
        return str(copy)
