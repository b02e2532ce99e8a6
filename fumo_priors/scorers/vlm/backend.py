"""What the three ways of running a vision-language model have in common."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...errors import FumoError
from ...settings import LABELS

# The log-probabilities of the five labels in order, None for one that is missing; or a box query's reply.
Answer = list[float | None] | str
Messages = list[dict[str, Any]]


@dataclass(eq=False)
class Query:
    image: np.ndarray  # (h, w, 3) uint8 RGB, already at the size that the model is to see.
    prompt: str
    max_tokens: int | None = None  # None asks for the labels' log-probabilities in place of a reply.
    repetition_penalty: float = 1.0  # Always sent, or the checkpoint's own value would fill in.
    answer: Future[Answer] = field(default_factory=Future)


class Backend:
    """A queue of queries, which a subclass's threads answer. After a fatal error, every query fails with it."""

    photos_in_flight = 32

    def __init__(self) -> None:
        self.queue: queue.SimpleQueue[Query | None] = queue.SimpleQueue()
        self.stopped = threading.Event()
        self._threads: list[threading.Thread] = []
        self._open: set[Query] = set()
        self._fatal: BaseException | None = None
        self._lock = threading.Lock()

    def submit(self, query: Query) -> None:
        with self._lock:
            if self._fatal:
                raise self._fatal
            self._open.add(query)
        self.queue.put(query)

    def resolve(self, query: Query, result: Answer | BaseException) -> None:
        with self._lock:
            if query not in self._open:
                return
            self._open.remove(query)
        if isinstance(result, BaseException):
            query.answer.set_exception(result)
        else:
            query.answer.set_result(result)

    def start_thread(self, work: Callable[..., None], *arguments: Any) -> threading.Thread:
        def guarded() -> None:
            try:
                work(*arguments)
            except BaseException as error:
                self._abort(error)

        self._threads.append(threading.Thread(target=guarded, daemon=True))
        self._threads[-1].start()
        return self._threads[-1]

    def next_query(self) -> Query | None:
        """Blocks until there is one; None once the backend has stopped."""
        query = self.queue.get()
        return None if self.stopped.is_set() else query

    def close(self) -> None:
        self._abort(FumoError("Scoring was stopped."))

    def _abort(self, error: BaseException) -> None:
        with self._lock:
            self._fatal = self._fatal or error
            unanswered = list(self._open)
        self.stopped.set()
        for query in unanswered:
            self.resolve(query, self._fatal)
        for _ in self._threads:
            self.queue.put(None)


def conversation(prompt: str, image_part: dict[str, Any]) -> Messages:
    return [{"role": "user", "content": [image_part, {"type": "text", "text": prompt}]}]


def label_token_ids(tokenize: Callable[[Messages, bool], list[int]]) -> list[int]:
    """The token with which each label would begin the reply, which depends on the chat template.

    `tokenize(messages, add_generation_prompt)` renders a conversation with the model's template.
    """

    def turn(role: str, text: str) -> dict[str, Any]:
        return {"role": role, "content": [{"type": "text", "text": text}]}

    question = [turn("user", "Rate it.")]
    prefix = tokenize(question, True)
    replies = [tokenize([*question, turn("assistant", label)], False) for label in LABELS]
    ids = [reply[len(prefix)] for reply in replies if reply[: len(prefix)] == prefix != reply]
    if len(set(ids)) != len(LABELS):
        raise FumoError(f"This model cannot score: {', '.join(LABELS)} do not begin with five distinct tokens.")
    return ids
