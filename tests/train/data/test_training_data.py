from unittest.mock import Mock

import numpy as np
import pytest
import reference
from helpers import photo, save, write_pairs, write_photos

from fumo_priors import FumoError, open_store
from fumo_train.data import crops as data
from fumo_train.data.augment import Augmentation
from fumo_train.data.crops import PRIORS, Crops, read_images
from fumo_train.settings import DataSettings
from fumo_train.training import train as training

JITTER = DataSettings(crop=96, brightness=0.2, contrast=0.2, saturation=0.2, hue=0.1, transpose=True)


@pytest.fixture(scope="module")
def muted(precompute, tmp_path_factory):
    """A pair of identical images that no jitter clips."""
    folder = tmp_path_factory.mktemp("muted")
    for role in ("blended", "transmission_layer"):
        save(folder / "d" / role / "a.png", photo(0, 128, 180) // 3 + 70)
    return open_store(precompute(folder / "d", folder / "s.zarr", size="native").store)


def test_the_augmented_residual_is_that_of_the_augmented_image(muted):
    crops = Crops([muted], JITTER, seed=0, reads=PRIORS)
    for index in range(12):
        example = crops(index)
        assert example["mixed"].min() > 0 and example["mixed"].max() < 1
        error = example["residual"] - reference.residual(255 * example["mixed"].astype(float))
        assert np.abs(error[31:-31, 31:-31]).max() < 1.3 / 255 < np.abs(example["residual"]).max() / 10
        np.testing.assert_array_equal(example["mixed"], example["target"])


@pytest.mark.parametrize(("flip", "transpose", "orientations"), [(True, False, 4), (True, True, 8), (False, True, 1)])
def test_crop_and_flips_apply_alike_to_images_and_priors(muted, flip, transpose, orientations):
    sample, flips = muted["blended/a.png"], set()
    for seed in range(60):
        change = Augmentation.draw(
            sample.shape, 96, DataSettings(flip=flip, transpose=transpose), np.random.default_rng(seed)
        )
        example = change.apply(read_images(sample, reads=PRIORS))
        directions = (-1 if change.flip_rows else 1, -1 if change.flip_columns else 1)
        flips.add((directions, change.transpose))
        whole = {"mixed": sample.mixed / 255, "intensity": sample.intensity[..., None], "residual": sample.residual}
        for name, image in whole.items():
            expected = image[change.top :, change.left :][:96, :96][:: directions[0], :: directions[1]]
            np.testing.assert_allclose(example[name], expected.swapaxes(0, int(change.transpose)), atol=1e-6)
    assert len(flips) == orientations


def test_an_example_follows_from_the_seed_and_its_index(muted):
    def mixed(seed, index):
        return Crops([muted], JITTER, seed, reads=PRIORS)(index)["mixed"].tobytes()

    assert mixed(0, 5) == mixed(0, 5) and len({mixed(0, 5), mixed(0, 6), mixed(1, 5)}) == 3


@pytest.mark.parametrize("reads", [["reflection"], PRIORS])
def test_the_cache_saves_reads_within_its_limit_and_changes_no_example(muted, pairs_store, monkeypatch, reads):
    stores = [muted, open_store(pairs_store)]

    def load(cache_gb):
        monkeypatch.setattr(data, "read_images", calls := Mock(wraps=read_images))
        crops = Crops(stores, DataSettings(crop=32, transpose=True, hue=0.1, cache_gb=cache_gb), 0, reads)
        return [crops(index) for index in range(60)], calls.call_count

    (plain, every), (partly, some), (cached, once) = load(0), load(5e-4), load(1)
    assert every == 60 > some > once == sum(map(len, stores))
    np.testing.assert_equal(partly, plain)
    np.testing.assert_equal(cached, plain)


@pytest.mark.parametrize(("weights", "share"), [((), 4 / 9), ((3, 1), 1 / 8), ((0, 1), 1 / 2)])
def test_stores_are_mixed_by_weight_or_size(muted, pairs_store, weights, share):
    crops = Crops([muted, open_store(pairs_store)], DataSettings(crop=16, weights=weights), 0, reads=["reflection"])
    assert np.mean([crops(index)["has_reflection"] for index in range(250)]) == pytest.approx(share, abs=0.08)


def test_unfit_stores_are_refused_before_any_model_loads(
    tmp_path, precompute, served, pairs_store, train_tiny, monkeypatch
):
    monkeypatch.setattr(training, "_run", lambda *_: pytest.fail("it got as far as the model"))
    pairs = write_pairs(tmp_path / "pairs", 1)
    cases = [
        ("without a target", [precompute(write_photos(tmp_path / "photos", 1), tmp_path / "a").store], {}),
        ("incomplete", [precompute(pairs, tmp_path / "b", only="scores").store], {}),
        ("different scorers", [pairs_store, served(pairs, tmp_path / "c", size=48).store], {}),
        ("different scorers", [pairs_store], {"validate": tmp_path / "c"}),
        ("differ in size", [pairs_store, precompute(pairs, tmp_path / "d").store], {}),
        ("crop of 64 is larger", [pairs_store], {"config": {"data": {"crop": 64}}}),
        ("one weight for each", [pairs_store], {"weights": [1, 2]}),
        ("not the paper's prior", [pairs_store], {"preset": "paper"}),
    ]
    for message, stores, options in cases:
        with pytest.raises(FumoError, match=message):
            train_tiny("coarse", tmp_path / "run", priors=stores, **options)
    with pytest.raises(FumoError, match="is not a run"):
        train_tiny("coarse", pairs)
    assert not (tmp_path / "run").exists()
