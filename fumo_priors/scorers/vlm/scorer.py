"""Scoring with a vision-language model: the queries that a photo needs, and what their answers mean."""

import math
import queue
import threading

import numpy as np
from PIL import Image
from qwen_vl_utils import smart_resize

from ...errors import BadInput
from ...images.pixels import resample
from ...priors.evidence import BoxQuery, Evidence
from ...priors.patches import cut_patch
from ...settings import LABELS, ScorerIdentity, Shape
from .backend import Answer, Backend, Query
from .families import box_extent, side_multiple

_LONGEST_STRIP = 150  # Qwen's processor refuses sides that differ by a factor of 200.
_MINUS_INFINITY = -9999  # How vLLM's server writes it in JSON.


class VlmScorer:
    def __init__(self, backend: Backend, identity: ScorerIdentity) -> None:
        self.photos_in_flight = backend.photos_in_flight
        self._backend = backend
        self._settings = identity.settings
        self._family = identity.family
        self._submitting = threading.Lock()

    def fill(self, image: np.ndarray, evidence: Evidence) -> None:
        # The box query goes first, because its reply takes many steps and a patch takes one.
        places: dict[Query, tuple[int, int] | None] = {}
        if evidence.needs_boxes:
            places[self._box_query(image)] = None
        for row, column in np.argwhere(evidence.unscored).tolist():
            patch = self._for_model(cut_patch(image, evidence.patch, row, column))
            places[Query(patch, self._settings.patch_prompt)] = (row, column)
        del image

        answered: queue.SimpleQueue[Query] = queue.SimpleQueue()
        with self._submitting:  # Photos then finish in turn, not all at the end.
            for query in places:
                query.answer.add_done_callback(lambda _, query=query: answered.put(query))  # type: ignore[misc]
                self._backend.submit(query)

        problems = []
        while places:
            query = answered.get()
            place = places.pop(query)
            try:
                if place is None:
                    self._record_boxes(query, evidence)
                else:
                    evidence.logits[place] = _checked_logits(query.answer.result())
            except BadInput as error:
                problems.append(f"the {'box query' if place is None else f'patch at {place}'} failed: {error}")
            query.image = np.empty(0)  # Its callback refers back to it, which would keep the pixels alive.
        if problems:
            raise BadInput(problems[0])

    def close(self) -> None:
        self._backend.close()

    def _box_query(self, image: np.ndarray) -> Query:
        seen = self._for_model(image, self._settings.box_max_pixels)
        height, width = box_extent(self._family, seen.shape[:2])
        prompt = self._settings.box_prompt.replace("{width}", str(width)).replace("{height}", str(height))
        return Query(seen, prompt, self._settings.box_max_tokens, self._settings.box_repetition_penalty or 1.0)

    def _record_boxes(self, query: Query, evidence: Evidence) -> None:
        seen: Shape = query.image.shape[:2]
        extent = box_extent(self._family, seen)
        try:
            evidence.box_query = BoxQuery(seen, extent, reply=str(query.answer.result()))
        except BadInput as error:
            evidence.box_query = BoxQuery(seen, extent, error=str(error))
            raise

    def _for_model(self, image: np.ndarray, max_pixels: int | None = None) -> np.ndarray:
        """Resized as Qwen's own tools do, so that no backend resizes it again in its own way."""
        height, width = (max(side, max(image.shape[:2]) // _LONGEST_STRIP) for side in image.shape[:2])
        size = smart_resize(height, width, side_multiple(self._family), max_pixels=max_pixels)
        return resample(image, size, Image.Resampling.BICUBIC)


def _checked_logits(answer: Answer) -> Answer:
    for label, value in zip(LABELS, answer, strict=True):
        if not isinstance(value, float | int):
            raise BadInput(f"the model gave no logit for {label}")
        if not _MINUS_INFINITY < value < math.inf:
            raise BadInput(f"the logit for {label} is not finite ({value}); float16 causes this, so use bfloat16")
    return answer
