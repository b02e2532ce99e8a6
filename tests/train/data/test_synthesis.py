import numpy as np
import pytest
from helpers import fumo, photo, read_lines, snapshot, write_photos

from fumo_priors import FumoError
from fumo_priors.datasets.sources import read_source
from fumo_train import synthesize
from fumo_train.data import blends
from fumo_train.data.blends import paper, varied


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos", 5)


@pytest.mark.parametrize("recipe", ["paper", "varied"])
def test_one_seed_gives_the_same_files_however_they_are_made(tmp_path, photos, recipe):
    (photos / "2.png").write_bytes((photos / "2.png").read_bytes()[:4000])
    options = {"recipe": recipe, "size": 64, "seed": 3}
    assert list(synthesize(photos, tmp_path / "one", 20, workers=1, **options).failures) == ["2.png"]
    synthesize(photos, tmp_path / "many", 12, workers=5, **options)
    (tmp_path / "many/reflection_layer/000004.png").unlink()
    assert synthesize(photos, tmp_path / "many", 20, workers=3, **options).made == 9
    assert snapshot(tmp_path / "one") == snapshot(tmp_path / "many")
    synthesize(photos, tmp_path / "other", 1, **options | {"seed": 4})
    assert len({(tmp_path / name / "blended/000000.png").read_bytes() for name in ("one", "other")}) == 2


def test_the_command_writes_a_source_whose_scenes_are_known(tmp_path, photos):
    fumo("synth", photos, "-o", tmp_path / "out", "--count", 10, "--size", 32)
    assert read_lines(tmp_path / "out/manifest.jsonl")[0].keys() == {
        "id",
        "mixed",
        "target",
        "reflection",
        "group",
        "cut_from",
    }
    assert sorted(entry.group for entry in read_source(tmp_path / "out", "all").entries) == sorted(
        f"{n}.png" for n in [*range(5)] * 2
    )


def test_other_settings_or_folders_are_refused(tmp_path, photos):
    synthesize(photos, tmp_path / "out", 2, size=32)
    before = snapshot(tmp_path)
    for output, options, message in [
        (tmp_path / "out", {"seed": 1}, "seed is 0 there and 1 now"),
        ("s3://bucket/pairs", {}, "needs a local path"),
        (tmp_path, {}, "not made by this command"),
    ]:
        with pytest.raises(FumoError, match=message):
            synthesize(photos, output, 2, size=32, **options)
    with pytest.raises(FumoError, match="two different photos"):
        synthesize(photos / "0.png", tmp_path / "new", 2)
    assert snapshot(tmp_path) == before


def test_paper_is_the_papers_formula():
    scene = photo(0, 96, 96)
    for seed in range(5):
        mixed, target, reflection = paper(scene, photo(1, 96, 96), np.random.default_rng(seed))
        np.testing.assert_array_equal(target, scene)
        for m, t, r in zip(*(image.reshape(-1, 3).T / 255 for image in (mixed, target, reflection)), strict=True):
            first, second, cross = np.linalg.lstsq(np.stack([t, r, t * r], axis=1), m)[0]
            assert 0.795 < first < 1.005 and 0.395 < second < 1.005
            assert cross == pytest.approx(-first * second, abs=0.005)
            assert np.abs(first * t + second * r + cross * t * r - m).max() < 0.7 / 255


def test_varied_adds_light_linearly(monkeypatch):
    def linear(image):
        return np.where(image <= 10, image / 255 / 12.92, ((image / 255 + 0.055) / 1.055) ** 2.4)

    def plain_srgb(light):
        return np.abs(linear(np.arange(256)) - light[..., None]).argmin(-1).astype(np.uint8)

    monkeypatch.setattr(blends, "tone_curve", lambda *_: plain_srgb)
    for seed in range(20):
        mixed, target, reflection = varied(photo(0, 32, 32) // 2, photo(1, 32, 32), np.random.default_rng(seed))
        passed, scene = (light[mixed < 240].mean() for light in (linear(mixed) - linear(reflection), linear(target)))
        assert 0.8 * scene - 0.005 < passed < scene + 0.005


def test_varied_varies():
    grey = np.full((96, 96, 3), 128, np.uint8)
    made = [varied(photo(0, 96, 96) // 2, grey, np.random.default_rng(seed)) for seed in range(120)]
    layers = np.array([reflection[..., 1] for _, _, reflection in made]).reshape(len(made), -1)
    assert 4 <= (layers.max(axis=1) == 0).sum() <= 25  # None at all.
    assert (np.ptp(layers, axis=1) > 40).sum() > 30  # Uneven, though the reflected photo is flat.
    assert (layers.max(axis=1) == 255).any()  # Lamps.
    assert any((mixed != target).any() for mixed, target, reflection in made if not reflection.any())  # Noise.
