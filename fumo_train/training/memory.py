"""How much of a step a GPU can take at once."""

import torch

from ..methods.base import Memory

_MARGIN, _CONTEXT_GIB = 1.1, 1.0  # For the allocator's gaps, and for CUDA itself.


def gpu_gibibytes() -> float | None:
    """Of the smallest visible card, so that all processes choose alike. None without a GPU."""
    cards = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return min((torch.cuda.get_device_properties(card).total_memory / 2**30 for card in cards), default=None)


def most_examples(memory: Memory | None, preset: str, crop: int | None) -> int | None:
    """How many fit in a batch without gradient checkpointing. None where that is unknown."""
    if not (memory and crop and preset == "paper" and (size := gpu_gibibytes())):
        return None
    return max(0, int(((size - _CONTEXT_GIB) / _MARGIN - memory.fixed) / (memory.example * (crop / 768) ** 2)))
