"""Offline vLLM: one engine for each GPU, all drawing from one queue."""

import itertools
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ...errors import FumoError
from ...runtime.devices import gpu_groups
from ...runtime.progress import counted, log
from ...settings import ScorerIdentity, Settings
from ..hub import model_folder
from . import vllm_engine
from .backend import Backend, Query
from .families import processor_options, side_multiple

_QUERIES_PER_ENGINE = 512  # Twice what it runs at once, so that it never waits for the next.
_PHOTOS_PER_ENGINE = 64
_SHUTDOWN_SECONDS = 10
_ENVIRONMENT = {
    # vLLM would otherwise report usage to its makers, and open its process group to the network.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # Building that sampler takes the CUDA toolkit, which pip does not bring, and greedy queries never use it.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
_OURS = ("model", "revision", "tokenizer", "logprobs_mode", "data_parallel_size")


def engine_options(identity: ScorerIdentity, overrides: dict[str, Any], on_gpu: bool) -> dict[str, Any]:
    """Keyword arguments for `vllm.LLM`, less the model. The defaults are sized for 7B on a 24 GB card."""
    if reserved := [name for name in _OURS if name in overrides]:
        raise FumoError(f"fumo sets `{reserved[0]}` itself; remove it from [vllm].")
    scorer = identity.settings
    image_tokens = scorer.box_max_pixels // side_multiple(identity.family) ** 2
    longest = image_tokens + scorer.box_max_tokens + max(len(scorer.box_prompt), len(scorer.patch_prompt)) + 256
    # Without a limit, vLLM would set memory aside for a 12.8-megapixel image that we never send.
    pixel_limit = {"max_pixels": max(scorer.box_max_pixels, 2**21)} if "qwen" in identity.family else {}
    processor = pixel_limit | processor_options(identity.family) | overrides.get("mm_processor_kwargs", {})
    defaults = {
        "dtype": "bfloat16" if on_gpu else "float32",  # float16 gives non-finite logits on some images.
        "max_model_len": -(-longest // 1024) * 1024,
        "max_num_seqs": 256,
        "max_num_batched_tokens": 8192,
        "gpu_memory_utilization": 0.9,
        "limit_mm_per_prompt": {"image": 1, "video": 0},
        # No image comes twice, and it stands first in the prompt, so these caches would only cost.
        "enable_prefix_caching": False,
        "mm_processor_cache_gb": 0,
    }
    if "head_dtype" in (model_overrides := overrides.get("hf_overrides", {})):
        raise FumoError("`head_dtype` changes the evidence, so it goes under [scorer] and not under [vllm].")
    head = {"head_dtype": "float32"} if scorer.head_dtype == "float32" else {}
    return defaults | overrides | {"mm_processor_kwargs": processor, "hf_overrides": model_overrides | head}


class VllmBackend(Backend):
    def __init__(self, identity: ScorerIdentity, settings: Settings) -> None:
        super().__init__()
        gpus_each = settings.vllm.get("tensor_parallel_size", 1) * settings.vllm.get("pipeline_parallel_size", 1)
        groups = gpu_groups(gpus_each)[: settings.run.engines]
        options = engine_options(identity, settings.vllm, on_gpu=bool(groups))
        options["model"] = model_folder(identity.settings.model, identity.settings.revision)
        environments = [{"CUDA_VISIBLE_DEVICES": group} for group in groups] or [{}] * (settings.run.engines or 1)
        self._engines = [_Engine(options, environment) for environment in environments]
        self.photos_in_flight = _PHOTOS_PER_ENGINE * len(self._engines)
        place = f"on {', '.join(groups) or 'the CPU'}, in {options['dtype']}"
        log.info(f"Starting {counted(len(self._engines), 'vLLM engine')} {place}; log: {self._engines[0].log_path}")
        try:
            for engine in self._engines:
                engine.receive()
        except BaseException:
            self.close()
            raise
        for engine in self._engines:
            self.start_thread(self._send, engine)
            self.start_thread(self._collect, engine)

    def close(self) -> None:
        super().close()
        for engine in self._engines:
            engine.stop()

    def _send(self, engine: "_Engine") -> None:
        for number in itertools.count():
            engine.room.acquire()
            if not (query := self.next_query()):
                return
            engine.asked[number] = query
            try:
                engine.pipe.send((number, query.image, query.prompt, query.max_tokens, query.repetition_penalty))
            except OSError:
                return  # `_collect` reports why.

    def _collect(self, engine: "_Engine") -> None:
        while True:
            for number, result in engine.receive():
                engine.room.release()
                self.resolve(engine.asked.pop(number), result)


class _Engine:
    def __init__(self, options: dict[str, Any], environment: dict[str, str]) -> None:
        self.asked: dict[int, Query] = {}
        self.room = threading.Semaphore(_QUERIES_PER_ENGINE)
        self._failed = self._stopping = False
        self.pipe, theirs = multiprocessing.Pipe()
        with theirs, tempfile.NamedTemporaryFile(prefix="fumo-vllm-", suffix=".log", delete=False) as log_file:
            self.log_path = log_file.name
            self._process = psutil.Popen(
                [sys.executable, "-P", "-u", "-m", vllm_engine.__name__, str(theirs.fileno())],
                env=_ENVIRONMENT | dict(os.environ) | environment,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.pipe.send(options)

    def receive(self) -> Any:
        try:
            message = self.pipe.recv()
        except (EOFError, OSError):
            message = "its process ended"
        if not isinstance(message, str):
            return message
        self._failed = not self._stopping
        # An error in vLLM's own child process reaches ours only as "see above".
        log_text = Path(self.log_path).read_text(errors="replace") if self._failed else ""
        causes = re.findall(r"\w+Error: .*", log_text)
        cause = f"\nThe first error in its log: {causes[0]}" if causes and causes[0] not in message else ""
        raise FumoError(
            f"The vLLM engine failed: {message}{cause}\nIts log is {self.log_path}. "
            "Without a GPU, use --backend transformers or --server."
        )

    def stop(self) -> None:
        self._stopping = True
        self.room.release()
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            family = [self._process, *self._process.children(recursive=True)]
            os.killpg(self._process.pid, signal.SIGTERM)
            # The GPU is free only once they are gone.
            deadline = time.monotonic() + _SHUTDOWN_SECONDS
            while time.monotonic() < deadline and any(map(_is_alive, family)):
                time.sleep(0.05)
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        if not self._failed:
            Path(self.log_path).unlink(missing_ok=True)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False
