"""The Dask stage: batches of scored samples go to workers, each of which commits its own parts."""

import math
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from pathlib import Path

import dask
from distributed import Client, Future, KilledWorker, as_completed
from distributed.comm import CommClosedError

from ..errors import FumoError
from ..priors.intensity import require_guided_filter
from ..runtime.progress import log, progress_bar
from ..store.records import Need, Root
from .map_task import MapWork, make_parts

PART_SAMPLES = 256
PART_BYTES = 200 * 2**20  # Uncompressed, as a worker holds it.
_LONGEST_WAIT = 120  # Seconds that scored samples wait for their part to fill.


class MapJob:
    def __init__(self, client: Client, store: Path, writer: str, root: Root, total: int) -> None:
        self._causes: dict[Need, str] = {}
        self._client = client
        self._destination = (store, writer, root)
        self._bar = progress_bar("Maps", total)
        self._threads, self._counted_at = 0, -math.inf
        self._part_samples, self._unsent = PART_SAMPLES, total
        self._share_out()
        self._sources: deque[Iterator[MapWork]] = deque()
        self._filling: dict[tuple[int, ...], tuple[float, list[MapWork]]] = {}
        self._running: dict[Future, list[MapWork]] = {}

    def add(self, source: Iterator[MapWork]) -> None:
        """`source` is drawn on only as workers come free."""
        self._sources.append(source)

    def skip(self, samples: int) -> None:
        self._bar.total -= samples
        self._unsent -= samples

    def advance(self, longest_wait: float = _LONGEST_WAIT) -> None:
        """Collect finished parts and start more, without blocking."""
        for future in [future for future in self._running if future.done()]:
            self._collect(future, self._running.pop(future))
        # A bounded window keeps the scheduler's graph small at any dataset size.
        while len(self._running) < 3 * self._count_threads() and (batch := self._next_batch(longest_wait)):
            self._running[self._client.submit(_run, _Opaque(*self._destination, batch), pure=False)] = batch
            self._unsent -= len(batch)

    def finish(self) -> dict[Need, str]:
        """Wait for every part. Gives the causes of failures, as `make_parts` does."""
        self._share_out()
        self.advance(longest_wait=0)
        while self._running:
            next(as_completed(self._running, loop=self._client.loop))
            self.advance(longest_wait=0)
        return self._causes

    def close(self) -> None:
        self._bar.close()

    def _share_out(self) -> None:
        """Cut finer where little is left, or one worker might have the last part while the others wait."""
        self._part_samples = min(self._part_samples, max(1, math.ceil(self._unsent / (2 * self._count_threads()))))

    def _count_threads(self) -> int:
        if time.monotonic() - self._counted_at > 1:  # Workers come and go, but asking takes a round trip.
            self._threads, self._counted_at = max(1, sum(self._client.nthreads().values())), time.monotonic()
        return self._threads

    def _next_batch(self, longest_wait: float) -> list[MapWork] | None:
        """A full one, or else one that has waited that long."""
        while self._sources:
            for work in self._sources[0]:
                # A part is padded to its largest image, so only similar shapes share one.
                shape_class = tuple(math.ceil(2 * math.log2(side)) for side in work.size)
                _, batch = self._filling.setdefault(shape_class, (time.monotonic(), []))
                batch.append(work)
                if len(batch) >= min(self._part_samples, part_capacity(work)):
                    return self._take(shape_class)
            self._sources.popleft()
        for shape_class, (since, _) in self._filling.items():
            if time.monotonic() - since >= longest_wait:
                return self._take(shape_class)
        return None

    def _take(self, shape_class: tuple[int, ...]) -> list[MapWork]:
        since, batch = self._filling.pop(shape_class)
        if rest := batch[self._part_samples :]:
            self._filling[shape_class] = since, rest
        return batch[: self._part_samples]

    def _collect(self, future: Future, batch: list[MapWork]) -> None:
        try:
            self._causes |= future.result()
        except (CancelledError, CommClosedError):
            raise FumoError("The Dask scheduler has gone. Run again to continue.") from None
        except KilledWorker:
            cause = "every worker that tried its part died, probably for lack of memory"
            self._causes |= {need: cause for work in batch for need in work.needs}
        self._bar.update(len(batch))


def part_capacity(work: MapWork) -> int:
    """How many samples like this one fit in a part."""
    channels = 7 + 3 * len(work.sample.layers) + 12 * len(work.sample.extra)
    return max(1, PART_BYTES // (work.size[0] * work.size[1] * channels))


class _Opaque:
    """A task's arguments. Dask would otherwise search every nested list and dataclass for futures."""

    def __init__(self, store: Path, writer: str, root: Root, batch: list[MapWork]) -> None:
        self.arguments = (store, writer, root, batch)


def _run(task: _Opaque) -> dict[Need, str]:
    return make_parts(*task.arguments)


@contextmanager
def dask_client(address: str, is_ours: bool) -> Iterator[Client]:
    # Dask would keep its last thousand messages, and with them as many batches.
    with dask.config.set({"distributed.admin.low-level-log-length": 10}):
        try:
            client = Client(address, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise FumoError(f"Cannot join the Dask scheduler at {address}: {error}") from None
        with client:
            if not is_ours:
                _check_workers(client)
            yield client


def _check_workers(client: Client) -> None:
    if not client.nthreads():
        log.info("The Dask scheduler has no workers yet. The maps will wait for them.")
    try:
        client.run(require_guided_filter)
    except (ImportError, CommClosedError) as error:
        raise FumoError(f"The Dask workers need the same fumo installed ({error}).") from None
