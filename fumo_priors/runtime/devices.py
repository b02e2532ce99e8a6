"""The GPUs that this process may use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import FumoError

QWEN_BYTES = 21 * 2**30  # A 24 GB card reports between 22 and 24 GiB.


def usable_gpus() -> dict[str, int]:
    """The bytes of each visible GPU by a name for CUDA_VISIBLE_DEVICES, less any that the others outclass.

    A display card beside a large one must not get an engine. Nor must one from before bfloat16, which Qwen needs.
    """
    count = torch.cuda.device_count() if best_device().type == "cuda" else 0
    visible = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")] + [""] * count
    # vLLM would take a number for NVML's index, whose order differs from CUDA's among unlike cards.
    cards = {
        name if name.startswith("MIG-") else f"GPU-{card.uuid}": card
        for name, card in zip(visible, map(torch.cuda.get_device_properties, range(count)), strict=False)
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
    except RuntimeError as error:
        if "can't allocate memory" not in str(error):
            raise
        raise FumoError(f"Out of memory. {advice}") from None


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    if torch.cuda.device_count():
        needed = {"12": "525", "13": "580"}.get(str(torch.version.cuda).partition(".")[0])
        raise FumoError(
            f"There is a GPU, but torch {torch.__version__} cannot use it. Its CUDA {torch.version.cuda} needs "
            f"{f'NVIDIA driver {needed} or later' if needed else 'a newer NVIDIA driver'}; `nvidia-smi` shows yours. "
            "Update the driver, install a torch that is built for it, or set CUDA_VISIBLE_DEVICES= to use the CPU."
        )
    return torch.device("cpu")


def uses_bfloat16(device: torch.device, precision: str = "auto") -> bool:
    return precision == "bfloat16" or (precision == "auto" and has_bfloat16(device))


def where(device: torch.device, precision: str = "auto") -> str:
    """For the line in which each job gives its device and precision."""
    name = f"the GPU ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "the CPU"
    return f"on {name}, in {'bfloat16' if uses_bfloat16(device, precision) else 'float32'}"


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
