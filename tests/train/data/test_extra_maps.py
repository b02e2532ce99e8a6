import numpy as np
import pytest
from helpers import fumo, photo, read_lines, save, snapshot, with_glare, write_lines
from PIL import Image

from fumo_priors import FumoError, curate_store, inspect_store, open_store, prune_store
from fumo_priors.errors import BadInput
from fumo_priors.priors.extra import fit_extra
from fumo_train import PriorDataset, Remover, remove, train

PLUGIN = """
import torch, fumo_train

class Network(torch.nn.Conv2d):
    def forward(self, inputs):
        return inputs["mixed"] + super().forward(torch.cat([inputs["depth"] / 255, inputs["labels"]], 1))

@fumo_train.register
class WithDepth(fumo_train.Method):
    name, reads = "with-depth", ("depth", "labels")

    def build(self):
        return Network(2, 3, 1)

    def losses(self, outputs, batch):
        return {"l1": (outputs["result"] - batch["target"]).abs().mean()}
"""


def write(folder, with_extra=True):
    """`depth` is the photo's red channel, so that a crop can be checked against it."""
    rows = []
    for seed in range(3):
        mixed = with_glare(photo(seed), seed)
        save(folder / f"m{seed}.png", mixed), save(folder / f"t{seed}.png", photo(seed))
        np.save(folder / f"{seed}.npy", mixed[..., 0].astype(float))
        save(folder / f"l{seed}.png", Image.fromarray((mixed[::2, ::2, 1] > 128).astype(np.uint16) * 7))
        extra = {"extra": {"depth": f"{seed}.npy", "labels": f"l{seed}.png"}} if with_extra else {}
        rows.append({"mixed": f"m{seed}.png", "target": f"t{seed}.png"} | extra)
    return write_lines(folder / "m.jsonl", rows)


def test_adding_them_rewrites_nothing_else_and_they_are_shown_and_kept(tmp_path, store, precompute):
    precompute(write(tmp_path, with_extra=False), store, size="native")
    before, recorded = snapshot(store), open_store(store).samples_fingerprint
    assert precompute(write(tmp_path), store, size="native").scored == 0
    changed = {str(name) for name, _ in snapshot(store).items() - before.items()}
    assert all(any(f"{word}/" in name for word in ("extra", "catalog", "files")) for name in changed)
    sample = open_store(store)["m1.png"]
    assert sample.extra["depth"].dtype == np.float32 and np.array_equal(sample.extra["depth"], sample.mixed[..., 0])
    assert sample.extra["labels"].shape == sample.shape and set(np.unique(sample.extra["labels"])) == {0, 7}
    assert open_store(store).samples_fingerprint == recorded and prune_store(store).freed == 0
    assert "depth for 3 samples" in fumo("inspect", store, "m1.png", "--png", tmp_path / "s.png").stdout
    inspect_store(store, html=tmp_path / "r.html", verify=True)
    assert "depth, lowest to highest" in (tmp_path / "r.html").read_text()
    assert read_lines(curate_store(store, tmp_path / "c.jsonl").manifest)[0]["extra"] == {
        "depth": "0.npy",
        "labels": "l0.png",
    }


def test_a_bad_one_fails_its_sample_by_name(tmp_path, store, precompute):
    manifest = write(tmp_path)
    np.save(tmp_path / "0.npy", np.full((120, 170), np.nan))
    np.save(tmp_path / "1.npy", np.zeros((170, 120)))
    (tmp_path / "2.npy").write_bytes((tmp_path / "2.npy").read_bytes()[:999])
    causes = list(precompute(manifest, store).failures.values())
    assert all(words in cause for words, cause in zip(("non-finite", "proportions", "damaged"), causes, strict=True))
    assert not precompute(write(tmp_path), store).failures


@pytest.mark.parametrize(
    ("saved", "kept"), [((1, 1, 40, 60), ()), ((40, 60, 1), ()), ((3, 40, 60), (3,)), ((20, 30, 5), (5,))]
)
@pytest.mark.parametrize("dtype", [bool, "u1", ">i8", "f2"])
def test_they_may_be_saved_in_any_usual_way(saved, kept, dtype):
    assert np.array_equal(fit_extra(np.ones(saved, dtype), (40, 60), (24, 36), "x"), np.ones((24, 36, *kept)))
    with pytest.raises(BadInput):
        fit_extra(np.ones(saved, dtype), (40, 66), (24, 40), "x")


def test_a_csv_names_them_in_columns_and_taken_names_are_refused(tmp_path, store, precompute):
    write(tmp_path)
    (manifest := tmp_path / "m.csv").write_text("mixed,extra.depth\nm0.png,0.npy\nm1.png,\n")
    precompute(manifest, store)
    assert [list(sample.extra) for sample in open_store(store).values()] == [["depth"], []]
    manifest.write_text("mixed,extra.target\nm0.png,0.npy\n")
    with pytest.raises(FumoError, match="line 2: 'target' cannot name an extra map"):
        precompute(manifest, store)


def test_the_dataset_crops_and_flips_them_with_the_rest(tmp_path, store, precompute):
    precompute(write(tmp_path), store, size="native")
    pairs = PriorDataset(store, crop=64, transpose=True)
    for item in map(pairs.drawn, range(16)):
        np.testing.assert_allclose(item["depth"], 255 * item["mixed"][:1], atol=1e-3)
        assert item["labels"].shape == (1, 64, 64)
    assert "labels" not in PriorDataset(store, extra=["depth"])[0]
    with pytest.raises(FumoError, match="no extra map named 'dpth'"):
        PriorDataset(store, extra=["dpth"])


def test_a_map_that_some_samples_lack_names_the_choice(tmp_path, store, precompute):
    lines = read_lines(manifest := write(tmp_path))
    del lines[0]["extra"]["labels"]
    precompute(write_lines(manifest, lines), store, size="native")
    with pytest.raises(FumoError, match=r"no extra map named 'labels'.* extra=\['depth'"):
        PriorDataset(store)


def test_a_method_trains_validates_and_removes_with_them(tmp_path, store, precompute):
    precompute(manifest := write(tmp_path), store)
    (plugin := tmp_path / "plugin.py").write_text(PLUGIN)
    options = {"plugin": plugin, "validate": store, "allow_overlap": True}
    assert train("with-depth", store, run := tmp_path / "run", steps=2, **options).validation["psnr"] > 0
    outputs = remove(manifest, run, tmp_path / "clean", plugin=plugin).outputs
    extra = {"depth": np.load(tmp_path / "0.npy"), "labels": np.asarray(Image.open(tmp_path / "l0.png"))}
    assert np.array_equal(Remover(run, plugin=plugin)(tmp_path / "m0.png", extra=extra), Image.open(outputs["m0.png"]))
    assert (
        "reads the extra map" in remove(tmp_path / "m0.png", run, tmp_path / "bare", plugin=plugin).failures["m0.png"]
    )
    np.save(tmp_path / "0.npy", np.zeros((120, 170)))
    precompute(manifest, store)
    with pytest.raises(FumoError, match="other extra maps"):
        train("with-depth", store, run, steps=3, **options)
