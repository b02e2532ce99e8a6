"""The scoring stage: many photos in flight at once, and their evidence committed as it comes."""

import itertools
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path

from .errors import BadInput
from .evidence import Evidence
from .images import read_image
from .patches import Shape, grid_shape, patch_size
from .progress import counted, progress_bar
from .scorers import Scorer
from .settings import Settings
from .store.arrays import read_evidence, write_evidence
from .store.records import EvidenceRow
from .store.snapshot import Located

_PIXELS_IN_FLIGHT = 400_000_000
_PART_PHOTOS = 1024
_TICK_SECONDS = 0.25


@dataclass(slots=True)
class Photo:
    hash: str
    path: str
    shape: Shape
    earlier: Located[EvidenceRow] | None  # What an interrupted run got of it.

    @property
    def pixels(self) -> int:
        return self.shape[0] * self.shape[1]


# By a photo's hash: its whole, committed evidence, or the cause of its failure.
Outcomes = dict[str, Located[EvidenceRow] | str]


def score(
    photos: Callable[[], Iterator[Photo]],
    load_scorer: Callable[[], Scorer],
    folder: Path,
    writer: str,
    settings: Settings,
) -> Generator[Outcomes]:
    """Score `photos()` into `folder`. Yields several times a second, so that the caller can do other work."""
    unreadable = 0
    for photo in photos():  # Files that failed last time must not cost a model's start-up every time.
        try:
            read_image(photo.path, photo.hash)
            break
        except BadInput as error:
            unreadable += 1
            yield {photo.hash: str(error)}
    else:
        return
    scorer = load_scorer()
    with ThreadPoolExecutor(scorer.photos_in_flight, "score") as pool:
        job = _ScoreJob(scorer, pool, lambda: itertools.islice(photos(), unreadable, None), folder, writer, settings)
        try:
            while job.photos_left or job.running:
                yield job.tick()
        finally:
            scorer.close()
            last = job.checkpoint()
            job.bar.close()
    yield last


class _ScoreJob:
    def __init__(
        self,
        scorer: Scorer,
        pool: ThreadPoolExecutor,
        photos: Callable[[], Iterator[Photo]],
        folder: Path,
        writer: str,
        settings: Settings,
    ) -> None:
        self.scorer, self.pool, self.waiting = scorer, pool, photos()
        self.folder, self.writer, self.settings = folder, writer, settings
        self.running: dict[Future[None], tuple[Photo, Evidence]] = {}
        self.ended: dict[str, Evidence] = {}  # Since the last checkpoint.
        self.saved_left: dict[str, int] = {}  # The queries left in each open photo's last saved state.
        self.answered = 0  # The queries of all ended photos.
        # The first checkpoints come early, so that the maps start early.
        self.interval = min(2.0, settings.run.checkpoint_seconds)
        self.last_checkpoint = time.monotonic()
        queries = [self._queries(photo) for photo in photos()]
        self.photos_left = len(queries)
        self.bar = progress_bar(f"Scoring {counted(len(queries), 'photo')}", sum(queries), "query")

    def tick(self) -> Outcomes:
        self._start_photos()
        outcomes: Outcomes = {}
        for future in wait(self.running, _TICK_SECONDS, FIRST_COMPLETED).done:
            photo, evidence = self.running.pop(future)
            self.ended[photo.hash] = evidence
            self.answered += self._queries(photo)
            try:
                future.result()
            except BadInput as error:
                outcomes[photo.hash] = str(error)
        self._start_photos()
        self._show_progress()
        if time.monotonic() - self.last_checkpoint >= self.interval or len(self.ended) >= _PART_PHOTOS:
            self.interval = min(2 * self.interval, self.settings.run.checkpoint_seconds)
            outcomes |= self.checkpoint()
        return outcomes

    def checkpoint(self) -> Outcomes:
        """Commit all that is new, partly scored photos too: on a slow scorer, one photo takes minutes."""
        self.last_checkpoint = time.monotonic()
        live = {photo.hash: evidence for photo, evidence in self.running.values()}
        now = self.ended | {key: replace(one, logits=one.logits.copy()) for key, one in live.items()}
        news = {key: one for key, one in now.items() if one.queries_left < self.saved_left[key]}
        self.saved_left = {key: now[key].queries_left for key in live}
        self.ended = {}
        rows = write_evidence(self.folder, self.writer, news) if news else []
        return {located.row.mixed: located for located in rows if located.row.queries_left == 0}

    def _start_photos(self) -> None:
        pixels = sum(photo.pixels for photo, _ in self.running.values())
        while self.photos_left and len(self.running) < self.scorer.photos_in_flight and pixels < _PIXELS_IN_FLIGHT:
            photo = next(self.waiting)
            self.photos_left -= 1
            pixels += photo.pixels
            earlier = photo.earlier
            evidence = read_evidence(earlier) if earlier else Evidence.blank(photo.shape, self.settings.scorer)
            self.saved_left[photo.hash] = evidence.queries_left
            self.running[self.pool.submit(self._score, photo, evidence)] = (photo, evidence)

    def _score(self, photo: Photo, evidence: Evidence) -> None:
        self.scorer.fill(read_image(photo.path, photo.hash), evidence)

    def _show_progress(self) -> None:
        partly = sum(self._queries(photo) - one.queries_left for photo, one in self.running.values())
        self.bar.update(self.answered + partly - self.bar.n)

    def _queries(self, photo: Photo) -> int:
        if photo.earlier:
            return photo.earlier.row.queries_left
        rows, columns = grid_shape(photo.shape, patch_size(photo.shape, self.settings.scorer))
        return rows * columns + 1
