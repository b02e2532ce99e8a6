"""What the objectives of all removal models share: crops from stores, and validation on whole images."""

import numpy as np

from fumo_priors.images import resize
from fumo_priors.store.reader import Store

from ..augment import Example
from ..carry import carry
from ..data import Crops
from ..inference import prepare, restore, tile_side, to_uint8, working_maps
from ..metrics import psnr, ssim
from ..models import RemovalModel
from ..settings import TrainSettings
from . import Objective, Validation

_GRID_ROWS, _GRID_WIDTH = 6, 256


class RemovalObjective(Objective):
    best_by = "psnr"

    def __init__(self, model: RemovalModel, crops: Crops, held_out: Store | None, settings: TrainSettings) -> None:
        super().__init__()
        self.model, self.crops, self.held_out, self.settings = model, crops, held_out, settings

    def example(self, index: int) -> Example:
        return self.crops(index)

    def validate(self) -> Validation | None:
        if not self.held_out:
            return None
        ids, data = self.held_out.ids, self.settings.data
        maps = working_maps(self.crops.stores[0].maps, data)
        places = np.linspace(0, len(ids) - 1, min(len(ids), self.settings.train.validate_samples)).round()
        figures, rows = [], []
        for number, place in enumerate(places.astype(int)):
            sample = self.held_out[ids[place]]
            assert sample.target is not None
            prepared = prepare(sample.mixed, sample.intensity if self.model.needs_priors else None, maps)
            outputs = restore(self.model, prepared.inputs, tile_side(data), self.settings.train.precision)
            result = carry(prepared.photo, prepared.working, outputs.pop("result"))
            figures.append([score(image, sample.target) for image in (result, sample.mixed) for score in (psnr, ssim)])
            if number % -(-len(places) // _GRID_ROWS) == 0:
                size = (max(1, min(2 * _GRID_WIDTH, _GRID_WIDTH * sample.shape[0] // sample.shape[1])), _GRID_WIDTH)
                shown = [sample.mixed, *map(to_uint8, outputs.values()), result, sample.target]
                rows.append(np.hstack([resize(np.ascontiguousarray(image), size) for image in shown]))
        names = ("psnr", "ssim", "input_psnr", "input_ssim")
        return dict(zip(names, np.mean(figures, axis=0).tolist(), strict=True)), np.vstack(rows)
