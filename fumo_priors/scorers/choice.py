"""Which scorer a new store gets when none is named."""

from ..errors import FumoError
from ..runtime.progress import log
from ..settings import LIGHT, QWEN, Settings

MOST_PHOTOS_BY_DEFAULT = 1000


def can_run_qwen(settings: Settings) -> bool:
    """Whether a GPU here can hold it, or the user has said how to run it."""
    if settings.server.urls or settings.run.backend != "auto":
        return True
    from ..runtime.devices import QWEN_BYTES, usable_gpus

    together = settings.vllm.get("tensor_parallel_size", 1) * settings.vllm.get("pipeline_parallel_size", 1)
    return sum(sorted(usable_gpus().values(), reverse=True)[:together]) >= QWEN_BYTES


def default_model(settings: Settings, photos: int) -> str:
    if can_run_qwen(settings):
        return QWEN
    if photos > MOST_PHOTOS_BY_DEFAULT:
        raise FumoError(
            f"No GPU here can hold Qwen2.5-VL, and {photos:,} photos are too many to give another scorer unasked. "
            f"For the paper's prior, run on a 24 GB GPU or give --server URL. For fumo's own, give --model {LIGHT}."
        )
    log.warning(
        "No GPU here can hold Qwen2.5-VL, so this uses fumo's light scorer, which is not the paper's prior. "
        "Choose with --model or --server."
    )
    return LIGHT
