import numpy as np
import pytest
import torch
from helpers import (
    fumo,
    method_on,
    photo,
    real_data,
    save,
    snapshot,
    with_glare,
    write_lines,
    write_pairs,
    write_photos,
)
from PIL import Image, ImageCms

from fumo_priors import FumoError, inspect_store, open_store
from fumo_priors.images import png
from fumo_priors.images.pixels import fit_short_side, read_image, resize
from fumo_priors.jobs.on_demand import RunScorer
from fumo_train import Remover, evaluate, remove
from fumo_train.evaluation.metrics import psnr
from fumo_train.inference.full_resolution import carry
from fumo_train.inference.naming import output_stems
from fumo_train.inference.restore import restore
from fumo_train.methods.ragnet.network import Ragnet
from fumo_train.settings import DataSettings


def pictures(folder):
    return {str(path): content for path, content in snapshot(folder).items() if path.suffix == ".png"}


@pytest.mark.parametrize("kind", ["coarse", "refine", "ragnet"])
def test_outputs_have_the_inputs_size_upright_with_its_profile(tmp_path, runs, kind):
    shapes = {"odd.png": (123, 217), "dot.png": (1, 1), "sub/tall é.jpg": (301, 57), "tiny.png": (9, 14)}
    for seed, (name, shape) in enumerate(shapes.items()):
        save(tmp_path / "in" / name, photo(seed, *shape))
    (turned := Image.Exif())[0x0112] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    save(tmp_path / "in/turned.png", np.rot90(photo(0, 123, 217)), exif=turned, icc_profile=profile)
    result = remove(tmp_path / "in", runs / kind, tmp_path / "out")
    assert not result.failures and result.outputs["sub/tall é.jpg"] == tmp_path / "out/sub/tall é.png"

    remover = Remover(runs / kind)
    for name, shape in shapes.items():
        output = read_image(result.outputs[name])
        assert output.shape[:2] == shape
        np.testing.assert_array_equal(output, remover(tmp_path / "in" / name))
    upright = Image.open(result.outputs["turned.png"])
    assert upright.info["icc_profile"] == profile and not upright.getexif()
    np.testing.assert_array_equal(np.asarray(upright), remover(photo(0, 123, 217)))


def test_strength_blends_between_the_photo_and_the_result(runs):
    remover, image = Remover(runs / "coarse"), photo(0) // 2 + 64
    full = remover(image)
    assert np.abs(full - image.astype(int)).mean() > 2
    np.testing.assert_array_equal(remover(image, strength=0), image)
    assert np.abs(remover(image, strength=0.5) - (full / 2 + image / 2)).max() <= 1
    for arguments in ((image, 2), (image / 255,), (image[..., 0],)):
        with pytest.raises(FumoError):
            remover(*arguments)


def test_priors_made_on_the_way_are_those_of_precompute(runs, pairs_store, tmp_path):
    pairs, sample = pairs_store.parent / "pairs", open_store(pairs_store)["blended/3.png"]
    prepared = Remover(runs / "refine").prepare(read_image(pairs / sample.id), sample.evidence)
    np.testing.assert_array_equal(prepared.inputs["intensity"][..., 0], sample.intensity)
    np.testing.assert_array_equal(prepared.inputs["residual"], sample.residual)
    remove(pairs, runs / "refine", tmp_path / "made")
    remove(pairs, runs / "refine", tmp_path / "read", priors=pairs_store)
    assert pictures(tmp_path / "made") == pictures(tmp_path / "read")
    assert evaluate(tmp_path / "made", pairs)["count"] == 8


def test_missing_or_foreign_priors_are_errors(runs, pairs_store, tmp_path, served):
    pairs = write_pairs(tmp_path / "pairs", 2, first=7)
    result = remove(pairs, runs / "refine", tmp_path / "out", priors=pairs_store)
    assert list(result.outputs) == ["blended/7.png"] and "no priors" in result.failures["blended/8.png"]
    with pytest.raises(FumoError, match="another scorer"):
        remove(pairs, runs / "refine", tmp_path / "other", priors=served(pairs, tmp_path / "s.zarr").store)


def test_a_vlm_scores_everything_and_is_gone_before_the_models_load(tmp_path, served, server, train_tiny, monkeypatch):
    pairs = write_pairs(tmp_path / "pairs", 3)
    train_tiny("coarse", tmp_path / "run", priors=served(pairs, tmp_path / "s.zarr", size=48).store)
    model, queries_at_load = Remover(tmp_path / "run").method, []
    monkeypatch.setattr(
        "fumo_train.runs.weights.load_method", lambda *_: queries_at_load.append(server.queries) or model
    )
    assert remove(pairs, tmp_path / "run", tmp_path / "out", server=server.url).made == 3
    assert queries_at_load == [42]
    local = Remover(tmp_path / "run", backend="transformers").remove_all([photo(0), photo(1, 60, 50)])
    assert [image.shape for image in local] == [(120, 170, 3), (60, 50, 3)]


def test_the_command_lists_bad_files_and_saves_extras(tmp_path, runs):
    photos = write_photos(tmp_path / "in", 2)
    save(photos / "0.jpg", photo(5))
    (photos / "1.png").write_bytes((photos / "1.png").read_bytes()[:3000])
    result = fumo(
        "remove", photos, "--model", runs / "refine", "-o", tmp_path / "out", "--coarse", "--compare", status=1
    )
    assert "1.png: cannot decode" in result.stderr and "latest.safetensors (refine, step 6 of 6)" in result.stderr
    assert pictures(tmp_path / "out").keys() == {
        f"0.{a}{b}.png" for a in ("jpg", "png") for b in ("", ".coarse", ".compare")
    }
    assert Image.open(tmp_path / "out/0.jpg.compare.png").size == (2 * 170, 120)


def test_ragnet_needs_no_scorer_and_shows_its_estimates(tmp_path, runs, monkeypatch):
    monkeypatch.setattr(RunScorer, "score_files", lambda *_, **__: pytest.fail("it scored"))
    remove(write_photos(tmp_path / "in", 1), runs / "ragnet", tmp_path / "out", compare=True)
    assert Image.open(tmp_path / "out/0.compare.png").size == (4 * 170, 120)


def test_a_rerun_continues_but_never_keeps_what_is_not_its_own(tmp_path, runs):
    photos = write_photos(tmp_path / "in", 4)
    out = photos / "out"
    remove(photos, runs / "coarse", out)
    first = pictures(out)
    assert remove(photos, runs / "coarse", out).made == 0
    (out / "0.png").unlink()
    save(out / "1.png", photo(1))
    save(photos / "2.png", photo(9))
    result = remove(photos, runs / "coarse", out)
    assert result.made == 1 and result.failures.keys() == {"1.png", "2.png"}
    assert all("--overwrite" in why for why in result.failures.values()) and pictures(out)["2.png"] == first["2.png"]
    np.testing.assert_array_equal(read_image(out / "1.png"), photo(1))
    assert remove(photos, runs / "coarse", out, overwrite=True).made == 2
    assert [name for name, content in pictures(out).items() if content != first[name]] == ["2.png"]

    before = snapshot(photos)
    for source, run, output, options, message in [
        (photos, "ragnet", out, {}, "weights is"),
        (photos, "coarse", out, {"strength": 0.5}, "strength is"),
        (photos, "coarse", photos, {}, "lies in the output folder"),
        (out / "0.png", "coarse", out, {}, "lies in the output folder"),
    ]:
        with pytest.raises(FumoError, match=message):
            remove(source, runs / run, output, **options)
    assert snapshot(photos) == before


def test_outputs_stay_inside_their_folder(tmp_path, runs):
    write_photos(tmp_path, 1)
    manifest = write_lines(tmp_path / "m.jsonl", [{"mixed": "0.png", "id": name} for name in ("../x", "/x")])
    files = set(remove(manifest, runs / "ragnet", tmp_path / "out").outputs.values())
    assert len(files) == 2 and {file.parent for file in files} == {tmp_path / "out"}


def test_names_never_collide():
    ids = ["a.jpg", "A.png", "b.v2.jpg", "b.v2.coarse.jpg", "c.jpg", "c.jpg.png", "d/c.jpg"]
    stems = output_stems(ids)
    files = [f"{stem}{extra}.png".lower() for stem in stems for extra in ("", ".coarse", ".compare")]
    assert len(set(files)) == len(files) and stems[:2] == ["a.jpg", "A.png"] and stems[-1] == "d/c"


class AddsItsOwnOffset(torch.nn.Module):
    """The worst case for seams: every tile comes back at another level."""

    multiple = 8

    def __init__(self):
        super().__init__()
        self.unused, self.shapes = torch.nn.Parameter(torch.zeros(1)), []

    def forward(self, inputs):
        self.shapes.append(inputs["mixed"].shape[2:])
        return {"result": inputs["mixed"] + 0.1 * (len(self.shapes) % 2), "same": inputs["mixed"]}


@pytest.mark.parametrize("shape", [(64, 500), (333, 64), (301, 407)])
def test_tiles_are_bounded_and_leave_no_seams(shape, pairs_store):
    model, image = AddsItsOwnOffset(), photo(0, *shape) / np.float32(400)
    method = method_on(pairs_store, "ragnet")
    method.network, method.data = model, DataSettings(crop=64)
    outputs = restore(method, {"mixed": image}, "float32")
    assert len(model.shapes) > 2 and max(height * width for height, width in model.shapes) <= 2.3 * 64**2
    np.testing.assert_allclose(outputs["same"], image, atol=1e-6)
    assert max(np.abs(np.diff(outputs["result"] - image, axis=axis)).max() for axis in (0, 1)) < 0.1 / 12


def test_carrying_keeps_the_photos_detail():
    clean = photo(0, 512, 512) // 2
    mixed, small = with_glare(clean, 0), (64, 64)
    np.testing.assert_array_equal(carry(mixed, resize(mixed, small), resize(mixed, small) / np.float32(255)), mixed)
    carried = carry(mixed, resize(mixed, small), resize(clean, small) / np.float32(255))
    assert psnr(carried, clean) > psnr(resize(resize(clean, small), (512, 512)), clean) + 10


def test_carrying_beats_upscaling_on_real_photos():
    for file in real_data("real_full_size").glob("blended/*"):
        mixed, target = read_image(file), read_image(file.parents[1] / "transmission_layer" / file.name)
        for side in (128, 768):
            size = min(fit_short_side(mixed.shape[:2], side), mixed.shape[:2])
            if size != mixed.shape[:2]:
                carried = carry(mixed, resize(mixed, size), resize(target, size) / np.float32(255))
                assert psnr(carried, target) > psnr(resize(resize(target, size), mixed.shape[:2]), target), (file, side)


def test_another_photo_of_the_same_name_overwrites_nothing(tmp_path, runs):
    remove(save(tmp_path / "a/x.png", photo(0)), runs / "ragnet", tmp_path / "out")
    before = pictures(tmp_path / "out")
    result = remove(save(tmp_path / "b/x.jpg", photo(1)), runs / "ragnet", tmp_path / "out")
    assert "another photo's result" in result.failures["x.jpg"] and pictures(tmp_path / "out") == before


def test_asking_for_extras_later_leaves_a_retouched_result_alone(tmp_path, runs):
    result = remove(photos := write_photos(tmp_path / "in", 1), runs / "ragnet", tmp_path / "out").outputs["0.png"]
    with result.open("rb") as file:
        marks = list(png.chunks(file, b"tEXt"))
    result.write_bytes(retouched := b"".join(png.with_chunks(save(tmp_path / "x.png", photo(5)).read_bytes(), marks)))
    assert remove(photos, runs / "ragnet", tmp_path / "out", compare=True).made == 1
    assert result.read_bytes() == retouched and (tmp_path / "out/0.compare.png").exists()


def test_options_that_cannot_act_are_refused(tmp_path, runs, pairs_store):
    for run, options in [
        (runs / "ragnet", {"priors": pairs_store}),
        (runs / "ragnet", {"config": {"maps": {"temperature": 2}}}),
        (runs / "coarse", {"server": "http://127.0.0.1:1"}),
        (Remover(runs / "coarse"), {"size": 64}),
    ]:
        with pytest.raises(FumoError, match=r"no effect|brings its own"):
            remove(pairs_store.parent / "pairs", run, tmp_path / "out", **options)


def test_results_reports_and_runs_hold_no_path(tmp_path, served, server, tiny_qwen, train_tiny, monkeypatch):
    pairs = write_pairs(tmp_path / "private folder/pairs", 3)
    store = served(pairs, tmp_path / "s.zarr", size=48).store
    train_tiny("coarse", tmp_path / "sent/run", priors=store, validate=store)
    (pairs / "blended/0.png").write_bytes(b"")
    served(pairs, store, size=48)
    inspect_store(store, html=tmp_path / "sent/report.html", against=store)
    assert remove(pairs, tmp_path / "sent/run", tmp_path / "sent/out", backend="transformers").made == 2
    assert "0.png is truncated" in (tmp_path / "sent/report.html").read_text()
    for name, content in snapshot(tmp_path / "sent").items():
        assert tmp_path.parent.name.encode() not in content and b"private" not in content, name

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
    with pytest.raises(FumoError, match=r"tiny-qwen from another machine.*`model` under"):
        Remover(tmp_path / "sent/run", backend="transformers")(photo(0))
    assert Remover(tmp_path / "sent/run", config={"scorer": {"model": str(tiny_qwen)}})(photo(0)).any()


def test_validation_and_removal_see_a_photo_alike_and_whole(tmp_path, precompute, train_tiny, monkeypatch):
    pairs = write_pairs(tmp_path / "pairs", 1, height=96, width=144)
    store, shapes, forward = precompute(pairs, tmp_path / "s.zarr").store, [], Ragnet.forward
    monkeypatch.setattr(
        Ragnet, "forward", lambda self, one: shapes.append(one["mixed"].shape[2:]) or forward(self, one)
    )
    scales = {"data": {"short_sides": [32, 96]}}
    trained = train_tiny("ragnet", tmp_path / "run", priors=store, validate=store, config=scales, steps=1)
    remove(pairs, tmp_path / "run", tmp_path / "out")
    assert shapes == [(64, 96)] * 2
    assert evaluate(tmp_path / "out", pairs)["psnr"] == pytest.approx(trained.validation["psnr"])


def test_evaluate_finds_each_sources_results_and_takes_no_other_photos(tmp_path, runs):
    first, second = write_pairs(tmp_path / "A", 2), write_pairs(tmp_path / "B", 2)
    save(second / "blended/0.png", with_glare(photo(0), 7))
    remove([first, second], runs / "ragnet", tmp_path / "both", compare=True)
    remove(first, runs / "ragnet", tmp_path / "one")
    assert (
        evaluate(tmp_path / "both", first) == evaluate(tmp_path / "one", first) != evaluate(tmp_path / "both", second)
    )
    with pytest.raises(FumoError, match=r"1 image .*\n.*0\.png was made from another photo"):
        evaluate(tmp_path / "one", second)
