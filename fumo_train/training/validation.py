"""Validating a removal method on whole images, by the path that removal takes."""

import numpy as np

from fumo_priors.interface import resize

from ..evaluation.metrics import psnr, ssim
from ..inference.full_resolution import carry
from ..inference.restore import prepare, restore, to_uint8, working_maps
from ..methods.base import Method, Validation

_GRID_ROWS, _GRID_WIDTH = 6, 256


def validate_removal(method: Method) -> Validation:
    held_out = method.held_out
    assert held_out
    ids, maps = held_out.ids, working_maps(method.stores[0].maps, method.data)
    places = np.linspace(0, len(ids) - 1, min(len(ids), method.loop.validate_samples)).round()
    figures, rows = [], []
    for number, place in enumerate(places.astype(int)):
        sample = held_out[ids[place]]
        assert sample.target is not None
        prepared = prepare(sample.mixed, sample.intensity if method.reads_priors() else None, maps)
        outputs = restore(method, prepared.inputs, method.loop.precision)
        result = carry(prepared.photo, prepared.working, outputs.pop("result"))
        figures.append([score(image, sample.target) for image in (result, sample.mixed) for score in (psnr, ssim)])
        if number % -(-len(places) // _GRID_ROWS) == 0:
            size = (max(1, min(2 * _GRID_WIDTH, _GRID_WIDTH * sample.shape[0] // sample.shape[1])), _GRID_WIDTH)
            shown = [sample.mixed, *map(to_uint8, outputs.values()), result, sample.target]
            rows.append(np.hstack([resize(np.ascontiguousarray(image), size) for image in shown]))
    names = ("psnr", "ssim", "input_psnr", "input_ssim")
    return dict(zip(names, np.mean(figures, axis=0).tolist(), strict=True)), np.vstack(rows)
