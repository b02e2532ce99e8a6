"""One photo's scores under a protocol."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from fumo_priors import FumoError
from fumo_priors.interface import BadInput, Shape, fit_long_side, fit_short_side, read_image, resample, resize

from ..settings import PUBLISHED_LONG_SIDE
from .benchmarks import Item
from .metrics import LEARNED, NEED_NO_TARGET, SSIM_WINDOW, is_capped, psnr, ssim

PROTOCOLS = ("rgb", "per-channel", "multiple-of-32")
_LARGEST_SIZE = 4096

Scores = dict[str, Any]  # By metric, with `capped`.


class Protocol:
    def __init__(self, name: str, size: int | str | None, metrics: Sequence[str]) -> None:
        if name not in PROTOCOLS:
            raise FumoError(f"--protocol takes one of {', '.join(PROTOCOLS)}, not {name!r}.")
        if unknown := set(metrics) - {*LEARNED, "psnr", "ssim"}:
            raise FumoError(f"--metrics takes any of {', '.join(LEARNED)}, not {min(unknown)!r}.")
        size = int(size) if isinstance(size, str) and size.isdecimal() and len(size) < 10 else size
        if size not in (None, "published", *range(8, _LARGEST_SIZE + 1)):
            raise FumoError(f"--size must be from 8 to {_LARGEST_SIZE:,}, or published, not {size}.")
        self.name, self.size, self.learned = name, size, [one for one in LEARNED if one in metrics]
        self._measures: dict[str, Any] = {"psnr": partial(psnr, per_channel=name != "rgb"), "ssim": ssim}

    def load(self) -> None:
        if self.learned:
            from .learned_metrics import load_metric

            self._measures |= {name: load_metric(name) for name in self.learned}

    def score(self, item: Item) -> tuple[Scores | None, list[Scores]] | BadInput:
        """Of the input, if it is known, and of each method's output."""
        try:
            truth, mixed, outputs = self.images(item)
        except BadInput as error:
            return error
        return None if mixed is None else self._score(mixed, truth), [self._score(one, truth) for one in outputs]

    def images(self, item: Item) -> tuple[np.ndarray | None, np.ndarray | None, list[np.ndarray]]:
        """The target, the input and the outputs, as (H, W, 3) uint8 at the size at which they are scored."""
        files = [item.target, item.mixed, *item.outputs]
        images = {file: read_image(file) for file in files if file}
        whole = next(iter(images.values())).shape[:2]
        if self.size == "published":
            shape = min(whole, fit_long_side(whole, PUBLISHED_LONG_SIDE))
        else:
            shape = fit_short_side(whole, self.size or "native")
        rounded = (shape[0] // 32 * 32, shape[1] // 32 * 32) if self.name == "multiple-of-32" else shape
        if min(rounded) < SSIM_WINDOW:
            raise BadInput("it is too small for SSIM's window")
        for file, image in images.items():
            # Programs differ in how they round the other side of a photo that they shrink.
            is_close = shape != whole and np.abs(np.subtract(image.shape[:2], shape)).sum() <= 1
            if image.shape[:2] not in (whole, shape, rounded) and not is_close:
                what = "mixed image" if file == item.mixed else f"output {file}"
                other = "target" if item.target else "photo"
                raise BadInput(
                    f"its {what} is {image.shape[1]}×{image.shape[0]}, and its {other} {whole[1]}×{whole[0]}"
                )
            images[file] = self._at_size(image, shape, rounded)
        return images.get(item.target or ""), images.get(item.mixed or ""), [images[file] for file in item.outputs]

    def _at_size(self, image: np.ndarray, shape: Shape, rounded: Shape) -> np.ndarray:
        if image.shape[:2] == rounded:
            return image
        image = resample(image, shape, Image.Resampling.LANCZOS) if self.size == "published" else resize(image, shape)
        return resample(image, rounded, Image.Resampling.BICUBIC)

    def _score(self, image: np.ndarray, truth: np.ndarray | None) -> Scores:
        names = [name for name in self._measures if truth is not None or name in NEED_NO_TARGET]
        capped = truth is not None and is_capped(image, truth, self.name != "rgb")
        return {name: self._measures[name](image, truth) for name in names} | {"capped": int(capped)}
