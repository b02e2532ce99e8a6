"""One offline vLLM engine in a process of its own, answering the queries that come down a pipe."""

import os
import queue
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any

_ADMITTED_PER_STEP = 64  # Preparing more at once would hold finished answers back.


def main(pipe: Connection) -> None:
    """Receive the engine's options, then (number, image, prompt, max_tokens, repetition_penalty) as in `Query`.

    Send None when ready, then lists of (number, answer or `BadInput`). A string is a fatal error.
    """
    # On CUDA vLLM forks its core. If that kept the pipe open, the parent would never learn of this process's death.
    os.set_inheritable(pipe.fileno(), False)
    os.register_at_fork(after_in_child=pipe.close)
    options = pipe.recv()
    incoming: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(pipe, incoming), daemon=True).start()
    try:
        _serve(pipe, incoming, options)
    except BaseException as error:  # After an error the engine keeps failing or hangs, so none is survivable.
        traceback.print_exc()
        pipe.send(f"{type(error).__name__}: {error}")
    finally:
        _end_with_children()


def _end_with_children() -> None:
    # Not SIGKILL: Python's resource tracker must live on to free the engine's shared memory.
    os.killpg(0, signal.SIGTERM)


def _receive(pipe: Connection, incoming: "queue.SimpleQueue[tuple[Any, ...]]") -> None:
    try:
        while True:
            incoming.put(pipe.recv())
    finally:  # The parent is gone, however it ended. Nothing may stay behind holding the GPU.
        _end_with_children()


def _serve(pipe: Connection, incoming: "queue.SimpleQueue[tuple[Any, ...]]", options: dict[str, Any]) -> None:
    from PIL import Image
    from vllm import LLM, SamplingParams
    from vllm.exceptions import VLLMValidationError
    from vllm.sampling_params import RequestOutputKind

    from ...errors import BadInput
    from .chat import Chat

    chat = Chat(options["model"])
    engine = LLM(**options).llm_engine
    greedy = {"temperature": 0, "output_kind": RequestOutputKind.FINAL_ONLY}
    labels = SamplingParams(max_tokens=1, logprob_token_ids=chat.label_ids, detokenize=False, **greedy)

    def admit(number: int, image: Any, prompt: str, max_tokens: int | None, penalty: float) -> None:
        request = {
            "prompt_token_ids": list(chat.token_ids(prompt)),
            "multi_modal_data": {"image": Image.fromarray(image)},
        }
        sampling = SamplingParams(max_tokens=max_tokens, repetition_penalty=penalty, **greedy) if max_tokens else labels
        try:
            engine.add_request(str(number), engine.renderer.render_cmpl([request])[0], sampling)
        except (ValueError, VLLMValidationError) as error:
            pipe.send([(number, BadInput(str(error)))])

    def answer(output: Any) -> Any:
        if output.finish_reason not in ("stop", "length"):
            return BadInput(f"vLLM broke off its answer ({output.finish_reason})")
        if not output.logprobs:
            return output.text
        return [getattr(output.logprobs[0].get(token), "logprob", None) for token in chat.label_ids]

    pipe.send(None)
    while True:
        if not engine.has_unfinished_requests():
            admit(*incoming.get())
        for _ in range(min(_ADMITTED_PER_STEP, incoming.qsize())):
            admit(*incoming.get())
        if engine.has_unfinished_requests():
            finished = [result for result in engine.step() if result.finished]
            if finished:
                pipe.send([(int(result.request_id), answer(result.outputs[0])) for result in finished])


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
