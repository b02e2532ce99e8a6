"""The two stages side by side: each photo goes on to the maps once its evidence is committed."""

import math
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import BadInput, FumoError
from ..images.pixels import fit_short_side
from ..runtime.files import is_remote
from ..runtime.progress import counted, human_bytes, log
from ..scorers.registry import load_scorer
from ..settings import Settings
from ..store.contents import failure_key
from ..store.records import Catalog, EvidenceIndex, EvidenceRow, Marker, SampleRow, read_record
from ..store.snapshot import Coverage, Located, locate_evidence
from ..store.writer import Writer
from .cluster import local_cluster
from .map_task import MapWork
from .pending import Backlog, Pending
from .scoring import Unscored, score

if TYPE_CHECKING:
    from .mapping import MapJob

# Compressed bytes a pixel, as measured on real photos.
_IMAGE_BYTES, _PRIOR_BYTES = 2.6, 1.0


@dataclass
class SourceCount:
    """Of the samples that a store lists from one source."""

    samples: int = 0
    complete: int = 0
    paired: int = 0


@dataclass
class PrecomputeResult:
    """`sources` covers the whole store. The other counts cover this run's sources and shard."""

    store: Path
    samples: int
    complete: int
    scored: int  # Photos that this run scored.
    mapped: int  # Samples that this run completed.
    failures: dict[str, str]  # The cause, by id.
    sources: dict[str, SourceCount]  # By path.


class Stages:
    """The committed evidence is the queue between them, so scoring can run any distance ahead."""

    def __init__(
        self, writer: Writer, before: Coverage, settings: Settings, listed: list[SampleRow], paths: dict[str, str]
    ) -> None:
        self.writer, self.before, self.settings = writer, before, settings
        self.causes: dict[str, str] = {}  # By `failure_key`, or by the hash of a layer.
        self.claimed_layers: set[str] = set()
        self.maps: MapJob | None = None
        self.scored, self.samples = 0, len(listed)
        self.problems = {sample.id: sample.problem for sample in listed if sample.problem}
        by_photo = defaultdict(list)
        for sample in listed:
            if not sample.problem and not before.is_complete(sample):
                by_photo[sample.mixed].append(sample)
        self.pending = sum(map(len, by_photo.values()))
        self.backlog = Backlog(
            Pending(samples, {key: paths[key] for one in samples for key in (one.mixed, one.prior, *one.layers) if key})
            for samples in by_photo.values()
        )

    def run(self, only: str | None) -> PrecomputeResult:
        with closing(self.backlog):
            with ExitStack() as stack:
                if only != "scores":
                    self._start_maps(stack, scored_only=only == "maps")
                if only != "maps":
                    self._score()
                if self.maps:
                    self.causes |= self.maps.finish()
            return self._conclude(only)

    def _conclude(self, only: str | None) -> PrecomputeResult:
        after = self.writer.coverage() if self.pending else self.before
        is_done = after.is_scored if only == "scores" else after.is_complete
        causes, failures, mapped = {}, dict(self.problems), 0
        for sample in (sample for photo in self.backlog for sample in photo.samples):
            keys = (failure_key(sample), *sample.layers)
            if cause := next((self.causes[key] for key in keys if key in self.causes), None):
                causes[failure_key(sample)] = cause
            if not is_done(sample):
                failures[sample.id] = cause or _why_pending(sample, after)
            mapped += after.is_complete(sample)
        self.writer.record_failures(causes)
        complete = self.samples - len(self.problems) - self.pending + mapped
        return PrecomputeResult(after.path, self.samples, complete, self.scored, mapped, failures, _count(after))

    def _fits(self, photo: Pending) -> bool:
        try:
            fit_short_side(photo.samples[0].shape, self.settings.maps.size)
        except BadInput as error:
            self._fail(photo, str(error))
            return False
        return True

    def _fail(self, photo: Pending, cause: str) -> None:
        self.causes |= dict.fromkeys(map(failure_key, photo.samples), cause)

    def _start_maps(self, stack: ExitStack, scored_only: bool) -> None:
        samples = (sample for photo in filter(self._fits, self.backlog) for sample in photo.distinct)
        if not (total := self._check_space(filter(self.before.is_scored, samples) if scored_only else samples)):
            return
        theirs = self.settings.run.scheduler
        address = (lambda: theirs) if theirs else stack.enter_context(local_cluster(self.settings.run.workers, total))
        from .mapping import MapJob, dask_client  # Slow to import, and a finished store needs none of it.

        client = stack.enter_context(dask_client(address(), is_ours=not theirs))
        self.maps = MapJob(client, self.before.maps_folder, self.writer.name, self.before.root, total)
        stack.callback(self.maps.close)
        if self.before.is_imported:
            self.maps.add(work for photo in self.backlog for work in self._map_work(photo, None))
        for part in self.before.evidence_parts:
            self.maps.add(self._map_work_of(part))
        self.maps.advance()

    def _check_space(self, samples: Iterable[SampleRow]) -> int:
        """Refuse if the disk cannot hold these samples. Gives their number."""
        count, needed, layers = 0, 0.0, set[str]()
        for sample in samples:
            height, width = fit_short_side(sample.shape, self.settings.maps.size)
            needed += height * width * (_PRIOR_BYTES + (1 + len(self._claim_layers(sample, layers))) * _IMAGE_BYTES)
            count += 1
        free = math.inf if is_remote(self.writer.path) else shutil.disk_usage(self.writer.path).free
        message = f"The maps and images of {counted(count, 'sample')} will take about {human_bytes(needed)}"
        if needed > free:
            raise FumoError(
                f"{message}, and {self.writer.path} has {human_bytes(free)} free. Make room, use a smaller --size, "
                "or start with --only scores."
            )
        if count:
            log.info(f"{message}.")
        return count

    def _unscored(self) -> Iterator[Unscored]:
        for photo in self.backlog:
            if not self.before.is_scored(first := photo.samples[0]) and self._fits(photo):
                earlier = self.before.partly_scored.get(first.mixed)
                yield Unscored(first.mixed, photo.paths[first.mixed], first.shape, earlier)

    def _score(self) -> None:
        folder, identity, settings = self.before.evidence_folder, self.before.root.scorer, self.settings
        ticks = score(
            self._unscored,
            lambda: load_scorer(identity, settings, self.writer.path),
            folder,
            self.writer.name,
            settings,
            0 if self.before.evidence_parts else settings.run.least_label_share,
        )
        with closing(ticks):
            for outcomes in ticks:
                parts = set()
                for mixed, outcome in outcomes.items():
                    if not isinstance(outcome, str):
                        self.scored += 1
                        parts.add(outcome.part.rpartition("/")[2])
                    elif photo := self.backlog.take(mixed):
                        self._fail(photo, outcome)
                        self._skip(len(photo.distinct))
                if self.maps:
                    for name in parts:
                        self.maps.add(self._map_work_of(folder / name))
                    self.maps.advance()

    def _map_work_of(self, evidence_part: Path) -> Iterator[MapWork]:
        marker = read_record(evidence_part, Marker[EvidenceIndex])
        for evidence in locate_evidence(evidence_part, marker.index) if marker else []:
            if not evidence.row.queries_left and (photo := self.backlog.take(evidence.row.mixed)):
                yield from self._map_work(photo, evidence)

    def _map_work(self, photo: Pending, evidence: Located[EvidenceRow] | None) -> Iterator[MapWork]:
        for sample in photo.distinct if self._fits(photo) else []:
            new_layers = self._claim_layers(sample, self.claimed_layers)
            if new_layers or sample.key not in self.before.maps:
                size = fit_short_side(sample.shape, self.settings.maps.size)
                yield MapWork(sample, size, photo.paths, evidence, new_layers)
            else:
                self._skip(1)

    def _claim_layers(self, sample: SampleRow, claimed: set[str]) -> list[str]:
        """Those that this sample is the first to need."""
        new = [one for one in dict.fromkeys(sample.layers) if one not in claimed and one not in self.before.layers]
        claimed.update(new)
        return new

    def _skip(self, samples: int) -> None:
        if self.maps:
            self.maps.skip(samples)


def _count(coverage: Coverage) -> dict[str, SourceCount]:
    catalog = read_record(coverage.path / "catalog", Catalog) or Catalog()
    counts = [SourceCount() for _ in catalog.sources]
    for row in catalog.samples:
        count = counts[row.source]
        count.samples += 1
        count.complete += coverage.is_complete(row)
        count.paired += bool(row.target)
    return {source.origin: count for source, count in zip(catalog.sources, counts, strict=True)}


def _why_pending(sample: SampleRow, coverage: Coverage) -> str:
    if coverage.is_scored(sample):
        return "its maps were not made; run again"
    return "it has not been scored yet; run without --only maps"
