"""The GPUs that this process may use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import FumoError

QWEN_BYTES = 21 * 2**30  # A 24 GB card reports between 22 and 24 GiB.


def usable_gpus() -> dict[str, int]:
    """The bytes of each visible GPU by its name in CUDA_VISIBLE_DEVICES, less any that the others outclass.

    A display card beside a large one must not get an engine. Nor must one from before bfloat16, which Qwen needs.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else map(str, range(torch.cuda.device_count()))
    cards = {
        name.strip(): torch.cuda.get_device_properties(index)
        for index, name in zip(range(torch.cuda.device_count()), names, strict=False)
    }
    sizes = {name: card.total_memory for name, card in cards.items() if card.major >= 8}
    enough = min(QWEN_BYTES, 0.9 * max(sizes.values(), default=0))
    return {name: size for name, size in sizes.items() if size >= enough}


def gpu_groups(group_size: int) -> list[str]:
    """A CUDA_VISIBLE_DEVICES value for each whole group of usable GPUs."""
    names = list(usable_gpus())
    return [",".join(names[start : start + group_size]) for start in range(0, len(names) - group_size + 1, group_size)]


@contextmanager
def out_of_memory_means(advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise FumoError(f"Out of GPU memory. {advice}") from None


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
