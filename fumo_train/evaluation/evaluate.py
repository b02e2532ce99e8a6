"""`evaluate`: any method's outputs against the truth, beside the untouched input."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fumo_priors import FumoError
from fumo_priors.interface import (
    BadInput,
    counted,
    expanded,
    first_few,
    fit_short_side,
    progress_bar,
    read_image,
    resize,
    thread_count,
)
from fumo_priors.interface.datasets import MIXED_FOLDERS, Entry, Source, folded, read_source

from .metrics import SSIM_WINDOW, is_capped, psnr, ssim
from .outputs import PLAIN, find_outputs

PROTOCOLS = ("rgb", "per-channel", "multiple-of-32")
LEARNED_METRICS = ("lpips", "clipiqa", "musiq")
_LARGEST_SIZE = 4096

Metrics = dict[str, Callable[[np.ndarray, np.ndarray], float]]


def evaluate(
    outputs: str | Path,
    truth: Source,
    *,
    protocol: str = "rgb",
    metrics: Sequence[str] = (),
    size: int | None = None,
    pattern: str = PLAIN,
) -> dict[str, Any]:
    """The scores that `fumo evaluate --json` prints (docs/removal.md), averaged over images.

    `metrics` adds any of `lpips`, `clipiqa` and `musiq`. `size` scores at that short side. `pattern` is an output's
    name, such as `{name}_output`. Unless every pair of `truth` has an output of the right size, this raises
    `FumoError`: a mean over fewer images compares with nothing.
    """
    if protocol not in PROTOCOLS:
        raise FumoError(f"--protocol takes one of {', '.join(PROTOCOLS)}, not {protocol!r}.")
    if unknown := set(metrics) - {*LEARNED_METRICS, "psnr", "ssim"}:
        raise FumoError(f"--metrics takes any of {', '.join(LEARNED_METRICS)}, not {min(unknown)!r}.")
    if size is not None and not 8 <= size <= _LARGEST_SIZE:
        raise FumoError(f"--size must be from 8 to {_LARGEST_SIZE:,}, not {size:,}.")
    folder = expanded(outputs).resolve()
    if not folder.is_dir():
        raise FumoError(f"{outputs} is not a folder of outputs.")
    listing = read_source(truth, "scoring")
    entries = listing.entries
    _refuse(listing.unread)
    _refuse({entry.id: entry.problem or "it has no target" for entry in entries if entry.problem or not entry.target})
    files = find_outputs(entries, folder, pattern)
    _refuse({entry.id: str(file) for entry, file in zip(entries, files, strict=True) if isinstance(file, BadInput)})

    measures: Metrics = {"psnr": partial(psnr, per_channel=protocol != "rgb"), "ssim": ssim}
    if learned := [name for name in LEARNED_METRICS if name in metrics]:
        from .learned_metrics import load_metric

        measures |= {name: load_metric(name) for name in learned}
    score = partial(_score, measures=measures, protocol=protocol, size=size)
    with ThreadPoolExecutor(1 if learned else thread_count()) as pool:
        results = list(progress_bar("Scoring", len(entries), over=pool.map(score, entries, files)))
    _refuse({entry.id: result for entry, result in zip(entries, results, strict=True) if isinstance(result, str)})

    fallback = Path(listing.origin).stem
    images = [
        {"id": entry.id, "dataset": _dataset(entry.id) or fallback} | result
        for entry, result in zip(entries, results, strict=True)
        if isinstance(result, dict)
    ]
    by_dataset = defaultdict(list)
    for image in images:
        by_dataset[image["dataset"]].append(image)
    datasets = {name: _means(members, measures) for name, members in by_dataset.items()}
    return {"protocol": protocol, "size": size} | _means(images, measures) | {"datasets": datasets, "images": images}


def _refuse(problems: dict[str, str]) -> None:
    if lines := [f"{name}: {cause}" for name, cause in problems.items()]:
        raise FumoError(f"{counted(len(lines), 'image')} cannot be scored, so no mean is given:\n{first_few(lines)}")


def _dataset(sample_id: str) -> str:
    """The path up to the folder of mixed images, or in other layouts the first folder."""
    folders = posixpath.dirname(sample_id).split("/")
    role = next((place for place, name in enumerate(folders) if folded(name) in MIXED_FOLDERS), 1)
    return "/".join(folders[:role])


def _score(entry: Entry, file: str, measures: Metrics, protocol: str, size: int | None) -> dict[str, Any] | str:
    """The output's scores with the input's under `input`, or the cause of failure."""
    try:
        truth, mixed, output = (read_image(path) for path in (entry.target or "", entry.mixed, file))
        shape = fit_short_side(truth.shape[:2], size or "native")
    except BadInput as error:
        return str(error)
    rounded = (shape[0] // 32 * 32, shape[1] // 32 * 32) if protocol == "multiple-of-32" else shape
    for name, image in (("mixed image", mixed), (f"output {file}", output)):
        if image.shape[:2] not in (truth.shape[:2], shape, rounded):
            return f"its {name} is {image.shape[1]}×{image.shape[0]}, and its target {truth.shape[1]}×{truth.shape[0]}"
    if min(rounded) < SSIM_WINDOW:
        return "it is too small for SSIM's window"
    truth, mixed, output = (_at_scoring_size(image, shape, rounded) for image in (truth, mixed, output))
    ours, theirs = ({name: score(image, truth) for name, score in measures.items()} for image in (output, mixed))
    return ours | {"capped": int(is_capped(output, truth, protocol != "rgb")), "input": theirs}


def _at_scoring_size(image: np.ndarray, shape: tuple[int, int], rounded: tuple[int, int]) -> np.ndarray:
    if image.shape[:2] == rounded:
        return image
    return np.asarray(Image.fromarray(resize(image, shape)).resize(rounded[::-1], Image.Resampling.BICUBIC))


def _means(images: list[dict[str, Any]], measures: Metrics) -> dict[str, Any]:
    def means(rows: list[dict[str, Any]]) -> dict[str, Any]:
        return {name: float(np.mean([row[name] for row in rows])) for name in measures}

    counts = {"count": len(images), "capped": sum(image["capped"] for image in images)}
    return counts | means(images) | {"input": means([image["input"] for image in images])}
