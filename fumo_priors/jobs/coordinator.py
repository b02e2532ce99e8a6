"""The two stages side by side: each photo goes on to the maps once its evidence is committed."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import BadInput
from ..images.pixels import fit_short_side
from ..scorers.registry import load_scorer
from ..settings import Settings
from ..store.contents import failure_key
from ..store.records import Catalog, EvidenceIndex, Marker, Need, SampleRow, read_record
from ..store.snapshot import Coverage, Located, locate_evidence
from ..store.writer import Writer, open_folders
from .cluster import local_cluster
from .map_task import MapWork
from .pending import Backlog, Claims, Pending
from .scoring import Unscored, score
from .space import check_space

if TYPE_CHECKING:
    from .mapping import MapJob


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
        self.causes: dict[Need, str] = {}
        self.claims = Claims(before)
        self.maps: MapJob | None = None
        self._waiting_cluster: tuple[Callable[[], str], int] | None = None  # Its address, and the samples for it.
        self.scored, self.samples = 0, len(listed)
        self.problems = {sample.id: sample.problem for sample in listed if sample.problem}
        by_photo = defaultdict(list)
        for sample in listed:
            if not sample.problem and not before.is_complete(sample):
                by_photo[sample.mixed].append(sample)
        self.pending = sum(map(len, by_photo.values()))
        self.backlog = Backlog(
            Pending(samples, {key: paths[key] for one in samples for key in one.files}) for samples in by_photo.values()
        )

    def run(self, only: str | None) -> PrecomputeResult:
        with closing(self.backlog):
            with ExitStack() as stack:
                if only != "scores":
                    self._start_cluster(stack, scored_only=only == "maps")
                # Otherwise our cluster has nothing to do yet, and can start up while the scorer does.
                if self.before.evidence_parts or self.settings.run.scheduler:
                    self._start_maps(stack)
                if only != "maps":
                    self._score(stack)
                self._start_maps(stack)
                if self.maps:
                    self.causes |= self.maps.finish()
            return self._conclude(only)

    def _conclude(self, only: str | None) -> PrecomputeResult:
        after = self.writer.coverage() if self.pending else self.before
        is_done = after.is_scored if only == "scores" else after.is_complete
        causes, failures, mapped = {}, dict(self.problems), 0
        for sample in (sample for photo in self.backlog for sample in photo.samples):
            if cause := next((self.causes[need] for need in sample.needs if need in self.causes), None):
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
        self.causes |= {("intensity", sample.key): cause for sample in photo.samples}

    def _start_cluster(self, stack: ExitStack, scored_only: bool) -> None:
        samples = (sample for photo in filter(self._fits, self.backlog) for sample in photo.distinct)
        if not (total := check_space(self.before, filter(self.before.is_scored, samples) if scored_only else samples)):
            return
        open_folders(self.before)
        theirs = self.settings.run.scheduler
        address = (lambda: theirs) if theirs else stack.enter_context(local_cluster(self.settings.run.workers, total))
        self._waiting_cluster = address, total

    def _start_maps(self, stack: ExitStack) -> None:
        if not self._waiting_cluster:
            return
        from .mapping import MapJob, dask_client  # Slow to import, and a finished store needs none of it.

        (address, total), self._waiting_cluster = self._waiting_cluster, None
        client = stack.enter_context(dask_client(address(), is_ours=not self.settings.run.scheduler))
        self.maps = MapJob(client, self.before.path, self.writer.name, self.before.root, total)
        stack.callback(self.maps.close)
        if self.before.is_imported:
            self.maps.add(work for photo in self.backlog for work in self._map_work(photo, None))
        for part in self.before.evidence_parts:
            self.maps.add(self._map_work_of(part))
        self.maps.advance()

    def _unscored(self) -> Iterator[Unscored]:
        for photo in self.backlog:
            if not self.before.is_scored(first := photo.samples[0]) and self._fits(photo):
                earlier = self.before.partly_scored.get(first.mixed)
                yield Unscored(first.mixed, photo.paths[first.mixed], first.shape, earlier)

    def _score(self, stack: ExitStack) -> None:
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
                self._start_maps(stack)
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

    def _map_work(self, photo: Pending, evidence: Located | None) -> Iterator[MapWork]:
        for sample in photo.distinct if self._fits(photo) else []:
            if needs := self.claims.first_to_need(sample):
                size = fit_short_side(sample.shape, self.settings.maps.size)
                parts = {one: part for one in sample.files if (part := self.before.part_with_image(one))}
                yield MapWork(sample, size, photo.paths, evidence, needs, parts)
            else:
                self._skip(1)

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
