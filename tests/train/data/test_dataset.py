import numpy as np
import pytest
import torch
from helpers import write_pairs, write_photos
from torch.utils.data import DataLoader, DistributedSampler

from fumo_priors import FumoError, open_store
from fumo_train import PriorDataset


@pytest.fixture(scope="module")
def stores(precompute, tmp_path_factory):
    """Large enough for OpenCV and Zarr to use their threads."""
    folder = tmp_path_factory.mktemp("dataset")
    sources = [write_pairs(folder / name, 3, first=first) for name, first in (("a", 0), ("b", 3))]
    return [precompute(source, f"{source}.zarr", size=512).store for source in sources]


def test_item_i_is_a_crop_of_sample_i(stores):
    pairs = PriorDataset(stores, crop=512, flip=False)
    samples = [sample for store in stores for sample in open_store(store).values()]
    assert len(pairs) == 6 and pairs.ids == [sample.id for sample in samples]
    for item, sample in zip(pairs, samples, strict=True):
        assert {name: (len(one), one.dtype) for name, one in item.items()} == {
            name: (1 if name == "intensity" else 3, torch.float32)
            for name in ("mixed", "target", "intensity", "residual")
        }
        row = item["mixed"][0, 0].numpy()
        left = int(
            np.abs(np.lib.stride_tricks.sliding_window_view(sample.mixed[0, :, 0] / 255, 512) - row).sum(1).argmin()
        )
        whole = {"target": sample.target / 255, "residual": sample.residual, "intensity": sample.intensity[..., None]}
        for name, image in whole.items():
            np.testing.assert_allclose(item[name].permute(1, 2, 0), image[:, left : left + 512], atol=1e-6)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_give_the_same_items_and_follow_the_epoch(stores, start):
    pairs = PriorDataset(stores, crop=496, seed=1, jitter=True, reflection=True, cache_gb=0.1)
    first = pairs[0]["mixed"]  # The parent has read from the store before it forks.
    loader = DataLoader(pairs, 2, num_workers=2, multiprocessing_context=start, persistent_workers=True, timeout=120)
    for epoch in range(2):
        pairs.set_epoch(epoch)
        loaded = torch.cat([batch["mixed"] for batch in loader])
        assert torch.equal(loaded, torch.stack([item["mixed"] for item in pairs]))
        assert torch.equal(loaded[0], first) == (epoch == 0)


def test_a_distributed_sampler_shares_the_samples_out(stores):
    pairs = PriorDataset(stores, crop=32)
    loaders = [DataLoader(pairs, sampler=DistributedSampler(pairs, 2, rank)) for rank in range(2)]
    seen = [batch["target"].numpy().tobytes() for loader in loaders for batch in loader]
    assert sorted(seen) == sorted(item["target"].numpy().tobytes() for item in pairs)


def test_what_the_trainer_refuses_is_refused(stores, tmp_path, precompute):
    photos = precompute(write_photos(tmp_path / "photos", 1), tmp_path / "s.zarr").store
    for arguments, options, message in [
        (photos, {}, "without a target"),
        (stores, {"crop": 1024}, "larger than"),
        (stores, {"flips": False}, "flips"),
        ([], {}, "at least one"),
    ]:
        with pytest.raises(FumoError, match=message):
            PriorDataset(arguments, **options)
