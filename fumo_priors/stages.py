"""The two stages side by side: each photo goes on to the maps once its evidence is committed."""

import itertools
import math
import shutil
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .errors import BadInput, FumoError
from .files import is_remote
from .images import fit_short_side
from .map_task import MapWork
from .progress import counted, human_bytes, log
from .score_job import Photo, score
from .scorers import load_scorer
from .settings import Settings
from .store.contents import Contents, Located, failure_key
from .store.records import EvidenceRow, SampleRow
from .store.writer import Writer

if TYPE_CHECKING:
    from .map_job import MapJob

# Compressed bytes a pixel, as measured on real photos.
_IMAGE_BYTES, _PRIOR_BYTES = 2.6, 1.0


@dataclass
class PrecomputeResult:
    """Counts cover this run's sources and shard."""

    store: Path
    samples: int
    complete: int
    scored: int  # Photos that this run scored.
    mapped: int  # Samples that this run completed.
    failures: dict[str, str]  # The cause, by id.


class Stages:
    def __init__(self, writer: Writer, contents: Contents, settings: Settings, paths: dict[str, str]) -> None:
        self.writer, self.contents, self.settings, self.paths = writer, contents, settings, paths
        self.causes: dict[str, str] = {}  # By `failure_key`, or by the hash of a layer.
        self.claimed_layers = set(contents.layers)
        self.maps: MapJob | None = None
        self.scored = 0

    def run(self, samples: list[SampleRow], only: str | None) -> PrecomputeResult:
        before = self.contents
        pending = [sample for sample in samples if not sample.problem and not before.is_complete(sample)]
        ready, unscored = self._plan(pending)
        with ExitStack() as stack:
            total = len(ready) + (0 if only == "maps" else sum(map(len, unscored.values())))
            if only != "scores" and total:
                self._check_space([*ready, *(() if only == "maps" else itertools.chain(*unscored.values()))])
                self._start_maps(stack, total)
            for sample in ready:
                self._map(sample, before.evidence.get(sample.mixed))
            if only != "maps":
                self._score(unscored)
            if self.maps:
                self.causes |= self.maps.finish()
        after = Contents(before.path, before.root) if pending else before
        causes = {failure_key(sample): cause for sample in pending if (cause := self._cause(sample))}
        self.writer.record_failures(causes)

        ours = {sample.source for sample in samples}
        others = [row for row in after.catalog.samples if row.source not in ours and not row.problem]
        if samples and only != "scores" and (behind := sum(not after.is_complete(row) for row in others)):
            log.warning(
                f"{counted(behind, 'sample')} from the store's other sources lack maps with these settings. "
                "Run precompute on those sources too, or go back to the earlier settings."
            )

        is_done = after.is_scored if only == "scores" else after.is_complete
        failures = {
            sample.id: sample.problem or causes.get(failure_key(sample), _why_pending(sample, after))
            for sample in samples
            if sample.problem or not is_done(sample)
        }
        complete, mapped = (sum(map(after.is_complete, rows)) for rows in (samples, pending))
        return PrecomputeResult(after.path, len(samples), complete, self.scored, mapped, failures)

    def _plan(self, pending: list[SampleRow]) -> tuple[list[SampleRow], dict[str, list[SampleRow]]]:
        """The samples that lack only maps, and the others by the photo that they wait for."""
        ready: list[SampleRow] = []
        unscored: dict[str, list[SampleRow]] = defaultdict(list)
        for sample in {failure_key(sample): sample for sample in pending}.values():
            try:
                fit_short_side(sample.shape, self.settings.maps.size)
            except BadInput as error:
                self.causes[failure_key(sample)] = str(error)
                continue
            (ready if self.contents.is_scored(sample) else unscored[sample.mixed]).append(sample)
        return ready, unscored

    def _check_space(self, samples: list[SampleRow]) -> None:
        needed, layers = 0.0, set(self.claimed_layers)
        for sample in samples:
            height, width = fit_short_side(sample.shape, self.settings.maps.size)
            images = 1 + len(set(sample.layers) - layers)
            layers.update(sample.layers)
            needed += height * width * (_PRIOR_BYTES + images * _IMAGE_BYTES)
        free = math.inf if is_remote(self.writer.path) else shutil.disk_usage(self.writer.path).free
        message = f"The maps and images of {counted(len(samples), 'sample')} will take about {human_bytes(needed)}"
        if needed > free:
            raise FumoError(
                f"{message}, and {self.writer.path} has {human_bytes(free)} free. Make room, use a smaller --size, "
                "or start with --only scores."
            )
        log.info(f"{message}.")

    def _start_maps(self, stack: ExitStack, total: int) -> None:
        from .map_job import MapJob, dask_client  # Slow to import, and a finished store needs none of it.

        client = stack.enter_context(dask_client(self.settings.run, total))
        self.maps = MapJob(client, self.contents.maps_folder, self.writer.name, self.contents.root, total)
        stack.callback(self.maps.close)

    def _score(self, unscored: dict[str, list[SampleRow]]) -> None:
        photos = [
            Photo(mixed, self.paths[mixed], samples[0].shape, self.contents.evidence.get(mixed))
            for mixed, samples in unscored.items()
        ]
        if self.maps:
            self.maps.advance()
        folder, identity, settings = self.contents.evidence_folder, self.contents.root.scorer, self.settings
        ticks = score(
            photos, lambda: load_scorer(identity, settings, self.writer.path), folder, self.writer.name, settings
        )
        with closing(ticks):
            for outcomes in ticks:
                for mixed, outcome in outcomes.items():
                    self.scored += not isinstance(outcome, str)
                    for sample in unscored.pop(mixed):
                        if isinstance(outcome, str):
                            self.causes[failure_key(sample)] = outcome
                        self._map(sample, outcome)
                if self.maps:
                    self.maps.advance()

    def _map(self, sample: SampleRow, evidence: Located[EvidenceRow] | str | None) -> None:
        if not self.maps:
            return
        new_layers = [layer for layer in dict.fromkeys(sample.layers) if layer not in self.claimed_layers]
        if isinstance(evidence, str) or (sample.key in self.contents.maps and not new_layers):
            self.maps.skip()
            return
        self.claimed_layers.update(new_layers)
        paths = {key: self.paths[key] for key in (sample.mixed, sample.prior, *sample.layers) if key}
        size = fit_short_side(sample.shape, self.settings.maps.size)
        self.maps.add(MapWork(sample, size, paths, evidence, new_layers))

    def _cause(self, sample: SampleRow) -> str | None:
        keys = (failure_key(sample), *sample.layers)
        return next((self.causes[key] for key in keys if key in self.causes), None)


def _why_pending(sample: SampleRow, contents: Contents) -> str:
    if contents.is_scored(sample):
        return "its maps were not made; run again"
    return "it has not been scored yet; run without --only maps"
