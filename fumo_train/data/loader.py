"""From examples to batches on a device."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from .augment import Example

# By name: (B, C, H, W) images in channels-last memory, (B,) scalars, or lists where shapes differ.
Batch = dict[str, Any]


def batches(
    example: Callable[[int], Example], indices: Iterable[range], threads: int, device: torch.device
) -> Generator[Batch]:
    """One batch for each range. Threads suffice, as decompressing and filtering release the GIL."""

    def load(batch_indices: range) -> Batch:
        batch = collate([example(index) for index in batch_indices])
        return _map_tensors(batch, torch.Tensor.pin_memory) if device.type == "cuda" else batch

    remaining = iter(indices)
    with ThreadPoolExecutor(threads, "loader") as pool:
        ahead: deque[Future[Batch]] = deque(pool.submit(load, one) for one in itertools.islice(remaining, 2 * threads))
        while ahead:
            ahead.extend(pool.submit(load, one) for one in itertools.islice(remaining, 1))
            yield _map_tensors(ahead.popleft().result(), lambda tensor: tensor.to(device, non_blocking=True))


def collate(examples: list[Example]) -> Batch:
    batch: Batch = {}
    for name in examples[0]:
        arrays = [example[name] for example in examples]
        if len({array.shape for array in arrays}) > 1:
            batch[name] = [torch.from_numpy(array) for array in arrays]
        else:
            stacked = torch.from_numpy(np.stack(arrays) if len(arrays) > 1 else arrays[0][None])
            batch[name] = stacked.permute(0, 3, 1, 2) if stacked.ndim == 4 and "mixed" in examples[0] else stacked
    return batch


def _map_tensors(batch: Batch, change: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
    return {name: list(map(change, one)) if isinstance(one, list) else change(one) for name, one in batch.items()}
