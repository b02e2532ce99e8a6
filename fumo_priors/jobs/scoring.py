"""The scoring stage: many photos in flight at once, and their evidence committed as it comes."""

import itertools
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..errors import BadInput, FumoError
from ..images.pixels import read_image
from ..priors.evidence import Evidence
from ..priors.patches import grid_shape, label_shares, patch_size
from ..runtime.progress import counted, progress_bar
from ..scorers.kind import Scorer
from ..settings import Settings, Shape
from ..store.arrays import read_evidence, write_evidence
from ..store.snapshot import Located

_PIXELS_IN_FLIGHT = 400_000_000
_PART_PHOTOS = 1024
_TICK_SECONDS = 0.25
_PATCHES_TO_JUDGE = 32


@dataclass(slots=True)
class Unscored:
    hash: str
    path: str
    shape: Shape
    earlier: Located | None = None  # What an interrupted run got of it.

    @property
    def pixels(self) -> int:
        return self.shape[0] * self.shape[1]


# By a photo's hash: its whole, committed evidence, or the cause of its failure.
Outcomes = dict[str, Located | str]


def score(
    photos: Callable[[], Iterator[Unscored]],
    start_scorer: Callable[[], Scorer],
    folder: Path,
    writer: str,
    settings: Settings,
    least_label_share: float = 0.0,
) -> Generator[Outcomes]:
    """Score `photos()` into `folder`. Yields several times a second, so that the caller can do other work.

    Nothing is committed until the first patches show that the labels get `least_label_share` of the probability.
    """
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
    scorer = start_scorer()
    with ThreadPoolExecutor(scorer.photos_in_flight, "score") as pool:
        job = _ScoreJob(scorer, pool, lambda: itertools.islice(photos(), unreadable, None), folder, writer, settings)
        job.unproven_share = least_label_share
        try:
            while job.photos_left or job.running:
                yield job.tick()
        finally:
            scorer.close()
            last = job.checkpoint()
            job.bar.close()
    job.judge(least_patches=1)
    yield last


class _ScoreJob:
    def __init__(
        self,
        scorer: Scorer,
        pool: ThreadPoolExecutor,
        photos: Callable[[], Iterator[Unscored]],
        folder: Path,
        writer: str,
        settings: Settings,
    ) -> None:
        self.scorer, self.pool, self.waiting = scorer, pool, photos()
        self.folder, self.writer, self.settings = folder, writer, settings
        self.running: dict[Future[None], tuple[Unscored, Evidence]] = {}
        self.ended: dict[str, Evidence] = {}  # Since the last checkpoint.
        self.saved_left: dict[str, int] = {}  # The queries left in each open photo's last saved state.
        self.unproven_share = 0.0  # The share that the labels have yet to be seen to get.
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
        self.judge(_PATCHES_TO_JUDGE)
        if time.monotonic() - self.last_checkpoint >= self.interval or len(self.ended) >= _PART_PHOTOS:
            self.interval = min(2 * self.interval, self.settings.run.checkpoint_seconds)
            outcomes |= self.checkpoint()
        return outcomes

    def checkpoint(self) -> Outcomes:
        """Commit all that is new, partly scored photos too: on a slow scorer, one photo takes minutes."""
        self.last_checkpoint = time.monotonic()
        if self._is_share_low(least_patches=1):  # It would bind the store to this prompt.
            return {}
        live = {photo.hash: evidence for photo, evidence in self.running.values()}
        now = self.ended | {key: replace(one, logits=one.logits.copy()) for key, one in live.items()}
        news = {key: one for key, one in now.items() if one.queries_left < self.saved_left[key]}
        self.saved_left = {key: now[key].queries_left for key in live}
        self.ended = {}
        rows = write_evidence(self.folder, self.writer, news) if news else []
        return {located.row.mixed: located for located in rows if located.row.queries_left == 0}

    def judge(self, least_patches: int) -> None:
        if self._is_share_low(least_patches):
            raise FumoError(
                f"The model gives the five labels only {self._shares().mean():.1%} of its probability, so it would "
                "begin its answer with another word, and its scores would mean little. Nothing was stored. Change "
                "`patch_prompt` under [scorer] or the model, or lower `least_label_share` under [run] to go on."
            )

    def _is_share_low(self, least_patches: int) -> bool:
        if not self.unproven_share or len(shares := self._shares()) < least_patches:
            return False
        is_low = bool(shares.mean() < self.unproven_share)
        self.unproven_share *= is_low
        return is_low

    def _shares(self) -> np.ndarray:
        so_far = [*self.ended.values(), *(evidence for _, evidence in self.running.values())]
        return np.concatenate([[], *(label_shares(evidence.logits) for evidence in so_far)])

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

    def _score(self, photo: Unscored, evidence: Evidence) -> None:
        self.scorer.fill(read_image(photo.path, photo.hash), evidence)

    def _show_progress(self) -> None:
        partly = sum(self._queries(photo) - one.queries_left for photo, one in self.running.values())
        self.bar.update(self.answered + partly - self.bar.n)

    def _queries(self, photo: Unscored) -> int:
        if photo.earlier:
            return photo.earlier.row.queries_left
        rows, columns = grid_shape(photo.shape, patch_size(photo.shape, self.settings.scorer))
        return rows * columns + 1
