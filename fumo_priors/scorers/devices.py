"""The GPUs that this process may use."""

import os

import torch


def gpu_memory() -> list[int]:
    """The bytes of each visible GPU."""
    return [torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count())]


def gpu_groups(group_size: int) -> list[str]:
    """A CUDA_VISIBLE_DEVICES value for each whole group of visible GPUs."""
    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in visible.split(",")] if visible else [str(i) for i in range(count)]
    return [",".join(names[start : start + group_size]) for start in range(0, count - group_size + 1, group_size)]


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
