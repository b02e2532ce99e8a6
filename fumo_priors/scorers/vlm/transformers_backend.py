"""Batched forward passes in this process, for machines without vLLM."""

from collections import defaultdict, deque
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, StoppingCriteriaList
from transformers.utils import logging as transformers_logging

from ...errors import FumoError
from ...runtime.devices import best_device, has_bfloat16, out_of_memory_means, where
from ...runtime.progress import log
from ...settings import ScorerIdentity, TransformersSettings
from ..hub import model_folder
from .backend import Answer, Backend, Query
from .chat import Chat
from .families import processor_options

# A batch is lost whole in a crash. On a CPU, large ones are no faster and can take minutes.
_CPU_BATCH_PARAMETERS = 10**9


class TransformersBackend(Backend):
    photos_in_flight = 8

    def __init__(self, identity: ScorerIdentity, settings: TransformersSettings) -> None:
        super().__init__()
        folder = model_folder(identity.settings.model, identity.settings.revision)
        device = best_device()
        precision = "bfloat16" if device.type == "cuda" and has_bfloat16(device) else "float32"
        log.info(f"The model runs {where(device, precision)}.")
        transformers_logging.disable_progress_bar()
        try:
            self._chat = Chat(folder)
            self._model = AutoModelForImageTextToText.from_pretrained(folder, dtype=getattr(torch, precision))
            if identity.settings.head_dtype == "float32":
                widen_head(self._model)
            self._model.to(device)
        except (OSError, ValueError, AttributeError, torch.OutOfMemoryError) as error:
            reason = str(error).partition("\n")[0]
            raise FumoError(f"Cannot load {folder} as a vision-language model: {reason}") from None
        self._options = processor_options(identity.family)
        self._patch_batch, self._box_batch = settings.patch_batch, settings.box_batch
        if device.type == "cpu":
            affordable = max(1, _CPU_BATCH_PARAMETERS // self._model.num_parameters())
            self._patch_batch = min(self._patch_batch, affordable)
        self._thread = self.start_thread(self._serve)

    def close(self) -> None:
        super().close()
        self._thread.join()
        self._model = None
        torch.cuda.empty_cache()

    @torch.inference_mode()
    def _serve(self) -> None:
        # Patches of one size need no padding. Box queries wait for each other, as decoding gains the most.
        patches: dict[tuple[int, ...], deque[Query]] = defaultdict(deque)
        boxes: deque[Query] = deque()
        while not self.stopped.is_set():
            while not self.queue.empty() or not (patches or boxes):
                if not (query := self.next_query()):
                    return
                (boxes if query.max_tokens else patches[query.image.shape]).append(query)
            if patches and len(boxes) < self._box_batch:
                shape, waiting = next(iter(patches.items()))
                batch = _take(waiting, self._patch_batch)
                if not waiting:
                    del patches[shape]
            else:
                batch = _take(boxes, self._box_batch)
            with out_of_memory_means("Lower box_batch and patch_batch under [transformers]."):
                answers = self._replies(batch) if batch[0].max_tokens else self._label_logits(batch)
            for query, answer in zip(batch, answers, strict=True):
                self.resolve(query, answer)

    def _inputs(self, batch: list[Query]) -> Any:
        return self._chat.processor(
            text=[self._chat.text(query.prompt) for query in batch],
            images=[[torch.tensor(query.image).permute(2, 0, 1)] for query in batch],
            padding=True,
            padding_side="left",
            add_special_tokens=False,
            input_data_format="channels_first",
            return_tensors="pt",
            **self._options,
        ).to(self._model.device, dtype=self._model.dtype)

    def _label_logits(self, batch: list[Query]) -> list[Answer]:
        # Qwen keeps its last reply's position offsets, and would apply them to this batch.
        self._model.base_model.rope_deltas = None
        logits = self._model(**self._inputs(batch), logits_to_keep=1, use_cache=False).logits[:, -1]
        return list(logits.float().log_softmax(-1)[:, self._chat.label_ids].tolist())

    def _replies(self, batch: list[Query]) -> list[Answer]:
        inputs = self._inputs(batch)
        tokens = self._model.generate(
            **inputs,
            max_new_tokens=batch[0].max_tokens,
            do_sample=False,
            repetition_penalty=batch[0].repetition_penalty,
            pad_token_id=self._chat.processor.tokenizer.pad_token_id,
            stopping_criteria=StoppingCriteriaList([lambda *_, **__: self.stopped.is_set()]),
        )
        return list(
            self._chat.processor.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        )


def widen_head(model: Any) -> None:
    """Compute the logits in float32. Near 24, bfloat16 has steps of 0.125, which move a score by up to 0.1."""
    head = model.get_output_embeddings()
    for name, parameter in list(head.named_parameters()):  # New ones, as the embeddings may share them.
        setattr(head, name, torch.nn.Parameter(parameter.float(), requires_grad=False))
    head.register_forward_pre_hook(lambda _, inputs: inputs[0].float())


def _take(waiting: deque[Query], count: int) -> list[Query]:
    return [waiting.popleft() for _ in range(min(count, len(waiting)))]
