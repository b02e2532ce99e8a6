import cv2
import numpy as np
import pytest
import reference
from helpers import photo, real_data, save
from hypothesis import given, settings
from hypothesis import strategies as st

from fumo_priors import open_store
from fumo_priors.images.pixels import fit_short_side, read_image, resize
from fumo_priors.priors.evidence import BoxQuery, Evidence
from fumo_priors.priors.intensity import boosted_patch_scores, intensity_map, to_levels
from fumo_priors.priors.patches import (
    cut_patch,
    expected_scores,
    grid_shape,
    logits_of,
    patch_means,
    patch_size,
    spread_over_labels,
)
from fumo_priors.priors.residual import lowpass
from fumo_priors.settings import MapSettings, ScorerSettings


def harsh_evidence(shape, seed):
    """Scores that jump across the whole range from patch to patch, under overlapping boxes."""
    evidence = Evidence.blank(shape, ScorerSettings())
    evidence.logits[...] = np.random.default_rng(seed).normal(0, 4, evidence.logits.shape)
    evidence.box_query = BoxQuery(shape, (1000, 1000), "[[103, 87, 611, 554], [407, 333, 958, 801]]")
    return evidence


def expected(image, evidence):
    return reference.intensity(image, expected_scores(evidence.logits, 1), evidence.boxes()[0])


def check_intensity(image, seed):
    evidence = harsh_evidence(image.shape[:2], seed)
    wanted = expected(image, evidence)
    assert np.abs(to_levels(intensity_map(image, evidence, MapSettings())) - 255 * wanted).max() <= 2

    size = fit_short_side(image.shape[:2], 768)
    stored = to_levels(intensity_map(resize(image, min(size, image.shape[:2])), evidence, MapSettings(), size))
    assert np.abs(stored - 255 * cv2.resize(wanted, size[::-1], interpolation=cv2.INTER_AREA)).mean() <= 0.5


@pytest.mark.parametrize("shape", [(300, 451), (750, 500), (611, 751), (1001, 803), (1333, 2001), (123, 700)])
def test_intensity_matches_the_definition(shape):
    check_intensity(photo(shape[0], *shape), seed=shape[1])


def test_intensity_matches_the_definition_on_real_photos():
    files = [*real_data("real_full_size").glob("blended/*"), *real_data("blown_out").iterdir()]
    for seed, file in enumerate(sorted(files)):
        check_intensity(read_image(file), seed)


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 1), (2, 2), (7, 90), (119, 500), (900, 1200)])
@pytest.mark.parametrize("level", [0, 255])
def test_flat_and_tiny_images_match_too(shape, level):
    image = np.full((*shape, 3), level, np.uint8)
    evidence = harsh_evidence(shape, 0)
    assert np.abs(intensity_map(image, evidence, MapSettings()) - expected(image, evidence)).max() <= 1.5 / 255
    assert (lowpass(image, 5) == level).all()


@pytest.mark.parametrize("shape", [(1, 1), (3, 200), (124, 124), (125, 125), (260, 333)])
@pytest.mark.parametrize("levels", [1, 5, 6])
def test_residual_matches_the_definition(shape, levels):
    image = np.random.default_rng(0).choice(np.array([0, 37, 255], np.uint8), (*shape, 3))
    ours = image.astype(float) - lowpass(image, levels)
    assert np.abs(ours - 255 * reference.residual(image, levels)).max() <= 0.55


@pytest.mark.parametrize("size", ["native", 768])
def test_stored_priors_match_the_definition_and_are_never_clipped(tmp_path, store, served, server, size):
    stars = np.zeros((200, 300, 3), np.uint8)
    stars[50:53, 50:53] = stars[:, 150:] = 255
    stars[100:103, 220:223] = 0
    blown_out = photo(1, 500, 700)
    blown_out[:350, :500] = 255
    images = {"stars": stars, "blown_out": blown_out, "large": photo(2, 900, 1100), "dot": photo(3, 1, 1)}
    for name, image in images.items():
        save(tmp_path / "photos" / f"{name}.png", image)
    server.reply = "[[20, 30, 200, 150], [100, 100, 280, 190]]"
    assert not served(tmp_path / "photos", store, size=size).failures

    opened = open_store(store)
    for name, image in images.items():
        sample = opened[f"{name}.png"]
        assert sample.intensity.dtype == sample.residual.dtype == np.float32
        assert np.abs(sample.residual - reference.residual(sample.mixed)).max() <= 0.55 / 255
        wanted = reference.intensity(image, sample.scores, sample.boxes)
        error = np.abs(sample.intensity - cv2.resize(wanted, sample.intensity.shape[::-1]))
        assert error.max() <= 2 / 255 if size == "native" else error.mean() <= 0.5 / 255
        assert min(sample.mixed.shape[:2]) == (min(image.shape[:2]) if size == "native" else 768)
    assert opened["stars.png"].residual.max() > 0.85 and opened["stars.png"].residual.min() < -0.85


def test_the_boost_never_lowers_a_score():
    logits = logits_of(spread_over_labels(np.array([[1, 2, 3, 4.5]])))
    evidence = Evidence((80, 320), 80, logits, BoxQuery((80, 320), (80, 320), "[[0, 0, 320, 80]]"))
    np.testing.assert_allclose(boosted_patch_scores(evidence, MapSettings()), [[1.5, 3, 3.8, 4.5]], atol=1e-5)


@pytest.mark.parametrize(
    ("long_side", "patch"), [(1, 80), (750, 80), (751, 130), (1000, 130), (1001, 170), (1900, 170), (1901, 200)]
)
def test_patch_size_follows_the_long_side(long_side, patch):
    assert patch_size((1, long_side), ScorerSettings()) == patch_size((long_side, 1), ScorerSettings()) == patch


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 90), st.integers(1, 90), st.integers(16, 40))
def test_patches_tile_the_edge_padded_photo(height, width, patch):
    image = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    rows, columns = grid_shape((height, width), patch)
    tiled = np.vstack([np.hstack([cut_patch(image, patch, r, c) for c in range(columns)]) for r in range(rows)])
    assert 0 <= len(tiled) - height < patch and 0 <= tiled.shape[1] - width < patch
    np.testing.assert_array_equal(
        tiled, np.pad(image, ((0, len(tiled) - height), (0, tiled.shape[1] - width), (0, 0)), "edge")
    )
    means = patch_means(image[..., 0].astype(np.float32), (height, width), patch)
    assert means[-1, -1] == pytest.approx(image[(rows - 1) * patch :, (columns - 1) * patch :, 0].mean(), abs=1e-3)


def test_scores_are_the_expectation_under_the_softmax():
    logits = np.log([0.1, 0.2, 0.3, 0.4, 1e-30]) + 700
    assert expected_scores(logits, 1) == pytest.approx(3.0)
    assert expected_scores(logits, 0.5) == pytest.approx(100 / 30)
    scores = np.array([1, 2.3, 5])
    np.testing.assert_allclose(expected_scores(logits_of(spread_over_labels(scores)), 1), scores, atol=1e-6)


def test_the_authors_boost_compounds_and_caps_where_ours_does_neither():
    logits = logits_of(spread_over_labels(np.array([[1.5, 1.5, 4.5]])))
    query = BoxQuery((80, 240), (80, 240), "[[0, 0, 240, 80], [80, 0, 160, 80]]")
    for rule, expected in (("union", [2.25, 2.25, 4.5]), ("authors", [2.25, 3.375, 3.8])):
        scores = boosted_patch_scores(Evidence((80, 240), 80, logits, query), MapSettings(boost_rule=rule))
        np.testing.assert_allclose(scores, [expected], atol=1e-5)
