"""Validating a removal method on whole images, by the path that removal takes."""

import numpy as np

from ..evaluation.grid import Panel, draw_grid
from ..evaluation.metrics import psnr, ssim
from ..inference.restore import at_full_size, estimates, prepare, restore, working_maps
from ..methods.base import Method, Validation

_GRID_ROWS, _GRID_WIDTH = 6, 256


def validate_removal(method: Method) -> Validation:
    held_out = method.held_out
    assert held_out
    ids, maps = held_out.ids, working_maps(method.maps, method.data)
    places = np.linspace(0, len(ids) - 1, min(len(ids), method.loop.validate_samples)).round()
    figures, rows = [], []
    for number, place in enumerate(places.astype(int)):
        sample = held_out[ids[place]]
        assert sample.target is not None
        extra = {name: sample.stored_extra(name) for name in method.extra()}
        prior = sample.intensity if method.reads_priors() else None
        prepared = prepare(sample.mixed, prior, maps, extra, method.tiled)
        outputs = restore(method, prepared.inputs, method.loop.precision)
        result = at_full_size(prepared, outputs)
        figures.append([score(image, sample.target) for image in (result, sample.mixed) for score in (psnr, ssim)])
        if number % -(-len(places) // _GRID_ROWS) == 0:
            ours, _, theirs, _ = figures[-1]
            columns = ["input", *(others := estimates(outputs)), "result", "target"]
            shown = [Panel(one, "") for one in others.values()]
            scored = [Panel(sample.mixed, f"{theirs:.2f} dB", sample.id), *shown, Panel(result, f"{ours:.2f} dB")]
            rows.append([*scored, Panel(sample.target, "")])
    names = ("psnr", "ssim", "input_psnr", "input_ssim")
    return dict(zip(names, np.mean(figures, axis=0).tolist(), strict=True)), draw_grid(columns, rows, _GRID_WIDTH)
