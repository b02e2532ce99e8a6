"""Several methods on several benchmarks."""

import json
import sys
import types

import numpy as np
import pytest
from helpers import fumo, photo, save, snapshot, write_lines, write_pairs, write_photos
from PIL import Image
from scipy import stats

from fumo_priors import FumoError
from fumo_train import evaluate
from fumo_train.evaluation.comparison import as_comparison

BENCHMARKS = {"nature": range(12), "real": range(12, 15)}
HOSTILE = r"a_b & 5% |\x{}<i>*"


@pytest.fixture
def work(tmp_path):
    """Both benchmarks number their photos from 0. `good` names its outputs in its own way."""
    rng = np.random.default_rng(0)
    for benchmark, seeds in BENCHMARKS.items():
        for number, seed in enumerate(seeds):
            write_pairs(tmp_path / benchmark, 1, first=seed, height=40, width=56)
            for file in (tmp_path / benchmark).glob(f"*/{seed}.png"):
                file.rename(file.with_stem(str(number)))
            for name, noise in (("good/{}/{}_output.png", 4), ("poor/{}/{}.png", 6)):
                noisy = photo(seed, 40, 56) + rng.normal(0, noise * rng.uniform(0.7, 1.3), (40, 56, 3))
                save(tmp_path / name.format(benchmark, number), noisy.clip(0, 255).astype(np.uint8))
    return tmp_path


def compare(work, **options):
    outputs, truths = [work / "good", work / "poor"], [work / name for name in BENCHMARKS]
    return evaluate(outputs, truths, pattern=["{name}_output", "{name}"], **options)


@pytest.fixture
def judges(monkeypatch):
    """Stand-ins for pyiqa's networks, whose weights need a download."""
    judge = lambda name, device: lambda image: image.mean() * (100 if name == "musiq" else 1)  # noqa: E731
    monkeypatch.setitem(sys.modules, "pyiqa", types.SimpleNamespace(create_metric=judge))


def test_each_cell_is_that_method_on_that_benchmark_and_the_average_goes_by_count(work):
    poor = compare(work)["methods"]["poor"]
    alone = {name: evaluate(work / "poor" / name, work / name)["psnr"] for name in BENCHMARKS}
    assert {name: one["psnr"] for name, one in poor["datasets"].items()} == alone
    assert poor["psnr"] == pytest.approx((12 * alone["nature"] + 3 * alone["real"]) / 15)


def test_the_interval_is_a_paired_bootstrap(work):
    scores = compare(work)
    good, poor = (
        np.array([one["psnr"] for one in scores["methods"][name]["images"][:12]]) for name in ("good", "poor")
    )
    expected = stats.bootstrap([good - poor], np.mean, method="percentile", rng=0).confidence_interval
    found = next(one for one in scores["differences"] if (one["dataset"], one["metric"]) == ("nature", "psnr"))
    assert (found["better"], found["worse"], found["difference"]) == (
        "good",
        "poor",
        pytest.approx((good - poor).mean()),
    )
    assert (found["low"], found["high"]) == pytest.approx(expected, abs=0.08)
    assert scores == compare(work)


def test_shots_of_one_scene_count_as_one(work):
    def width(scene):
        rows = [
            {"id": str(n), "mixed": f"blended/{n}.png", "target": f"transmission_layer/{n}.png", "group": scene(n)}
            for n in range(12)
        ]
        found = evaluate(work / "poor/nature", write_lines(work / "nature/m.jsonl", rows))["differences"][0]
        return found["low"] and found["high"] - found["low"]

    assert width(lambda n: "one") is None and width(lambda n: n // 6) != width(lambda n: n)


def test_the_command_prints_one_table_with_the_best_marked(work):
    command = ["evaluate", "good", "poor", "--truth", *BENCHMARKS, "--pattern", "{name}_output", "--pattern", "{name}"]
    scores = json.loads(fumo(*command, "--json", cwd=work).stdout)
    good, poor = (f"{scores['methods'][name]['psnr']:.2f}" for name in ("good", "poor"))
    for option, row in [
        ([], f"{good}*  {poor} "),
        (["--markdown"], f"| **{good}** | {poor} |"),
        (["--latex"], rf"& \textbf{{{good}}} & {poor} &"),
    ]:
        line = next(line for line in fumo(*command, *option, cwd=work).stdout.splitlines() if "Average (15)" in line)
        assert row in line and " to +" in line
    assert fumo(*command, "--csv", cwd=work).stdout.count(",poor\n") == 15 + 2 + 1
    assert "input_psnr" in fumo("evaluate", "--truth", "real", "poor/real", cwd=work).stdout


def test_names_stay_text(work):
    scores = compare(work, names=[HOSTILE, "two\nlines"])
    assert r"| a\_b \& 5% \|\\x{}\<i\>\* | two lines |" in as_comparison(scores, "markdown")
    latex = r"a\_b \& 5\% \textbar{}\textbackslash{}x\{\}\textless{}i\textgreater{}{*} & two lines &"
    assert latex in as_comparison(scores, "latex")


def test_one_file_is_never_scored_for_two_benchmarks(work):
    with pytest.raises(FumoError, match=r"could be the output for nature/blended/0\.png or for real"):
        evaluate(work / "poor/nature", [work / name for name in BENCHMARKS])


def test_the_figure_shows_the_named_photos_and_replaces_only_a_figure(work):
    for photos in ([], ["real/blended/1.png", "11"]):
        compare(work, figure=work / "figure.png", photos=photos)
    figure = np.asarray(Image.open(work / "figure.png"))
    assert figure.shape[1] == 4 * 404 + 4 and 2 * 286 < len(figure) < 3 * 286
    truth = figure[31 : 31 + 286, -404:-4]
    assert np.abs(np.asarray(Image.fromarray(truth).resize((56, 40)), int) - photo(13, 40, 56)).mean() < 4
    before = snapshot(work)
    for options, message in (
        ({"photos": ["1"]}, "fits 2 photos"),
        ({"figure": work / "poor/real/0.png"}, "not made by"),
    ):
        with pytest.raises(FumoError, match=message):
            compare(work, **{"figure": work / "figure.png"} | options)
    assert snapshot(work) == before


def test_wild_photos_are_scored_without_a_target(tmp_path, judges):
    wild = write_photos(tmp_path / "wild", 3)
    for seed in range(3):
        save(tmp_path / f"out/{seed}/errnet.png", photo(seed) // 2)
    with pytest.raises(FumoError, match="--metrics clipiqa,musiq"):
        evaluate(tmp_path / "out", wild, pattern="{name}/errnet")
    scores = evaluate(
        tmp_path / "out", wild, metrics=["clipiqa", "musiq"], pattern="{name}/errnet", figure=tmp_path / "f.png"
    )
    assert "psnr" not in scores and scores["musiq"] == pytest.approx(scores["input"]["musiq"] / 2, abs=0.2)
    alone = evaluate(tmp_path / "out", metrics=["musiq"])
    assert (alone["musiq"], alone["input"]) == (scores["musiq"], {}) and "MUSIQ" in as_comparison(alone)
