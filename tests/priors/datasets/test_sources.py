"""Layouts, manifests and splits. Listing opens no image, so the files here are empty or hold a name."""

import json
import os

import pytest
from helpers import REPOSITORY, fumo, read_lines, write_lines
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fumo_priors import Folders, FumoError, make_manifest
from fumo_priors.datasets import sources
from fumo_priors.datasets.splits import REAL_TEST_IDS


def read_source(source, use="all", **options):
    return sources.read_source(source, use, **options)


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.fsencode(name))
    return root


def triples(source, root):
    return {
        entry.id: tuple(file and os.path.relpath(file, root) for file in (entry.target, entry.reflection))
        for entry in read_source(source).entries
    }


LAYOUTS = {
    "real": ("blended/1.jpg", "transmission_layer/1.jpg", None),
    "layer": ("blended/1.jpg", "transmission_layer/1.png", "reflection_layer/1.png"),
    "case": ("Blended/IMG_1.JPG", "Transmission_Layer/img_1.png", None),
    "accents": ("blended/caf\u00e9.jpg", "transmission_layer/cafe\u0301.jpg", None),
    "nature": ("natural_I/1-2_31.jpg", "natural_T/1-2_31.jpg", None),
    "nature test": ("testB/1_143.jpg", "testA1/1_143.jpg", None),
    "solid": ("Solid/1/Focus/11/m.jpg", "Solid/1/Focus/11/g.jpg", "Solid/1/Focus/11/r.jpg"),
    "postcard": ("Post card/ab/5/ab-5-m-11.png", "Post card/ab/5/ab-5-g-11.png", "Post card/ab/5/ab-5-r-11.png"),
    "rr4k": ("reflection/1.png", "transmission/1.png", None),
    "rr4k blend": ("blend/1.png", "transmission/1.png", None),
    "openrr": ("val_300_blended/0.jpg", "val_300_transmission/0.jpg", None),
    "suffixed": ("blended-2/0.jpg", "transmission_layer-2/0.jpg", "reflection_layer-2/0.jpg"),
    "roles in names": ("blended/0_m.jpg", "transmission_layer/0_g.jpg", "reflection_layer/0_r.jpg"),
    "one folder": ("1_input.png", "1_gt.png", None),
    "rrw": ("hf/wild_1/frame_001260.jpg", "hf/GT_hf/wild_1_GT.png", None),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_is_recognised(tmp_path, name):
    mixed, *layers = LAYOUTS[name]
    assert triples(touch(tmp_path, mixed, *filter(None, layers)), tmp_path) == {mixed: tuple(layers)}


def test_all_layouts_nested_in_one_bundle(tmp_path):
    nested = [[file and f"train/set {n}/{file}" for file in files] for n, files in enumerate(LAYOUTS.values())]
    touch(tmp_path, "VOC/JPEGImages/1.jpg", *filter(None, (file for files in nested for file in files)))
    assert triples(tmp_path, tmp_path) == {mixed: tuple(layers) for mixed, *layers in nested}
    assert list(read_source(tmp_path).unmatched) == ["VOC/JPEGImages/1.jpg"]


def test_unmatched_files_are_listed(tmp_path):
    touch(tmp_path / "d", "blended/1.png", "blended/2.png", "blended/4.bmp", "transmission_layer/1.png")
    touch(tmp_path / "d/transmission_layer", "3.png", "4.png", "4.jpg")
    result = fumo("manifest", tmp_path / "d", "-o", tmp_path / "m.jsonl", status=1)
    for line in ("blended/2.png: no target", "transmission_layer/3.png: no mixed", "blended/4.bmp: several files"):
        assert line in result.stderr
    assert read_lines(tmp_path / "m.jsonl") == [
        {"id": "blended/1.png", "mixed": "d/blended/1.png", "target": "d/transmission_layer/1.png"}
    ]


def test_reflection_beside_blend_is_neither_mixed_nor_a_layer(tmp_path):
    touch(tmp_path, "blend/1.png", "transmission/1.png", "reflection/1.png")
    assert triples(tmp_path, tmp_path) == {"blend/1.png": ("transmission/1.png", None)}
    assert "--reflection" in read_source(tmp_path).unmatched["reflection/1.png"]


@pytest.mark.parametrize(
    "files",
    [
        ("input/1.png", "gt/1.png"),
        ("input/1.png", "output/1.png"),
        ("blended/1.png", "sharp/1.png"),
        ("a/glass/1.png", "a/clean/1.png"),
        ("set/transmission_layer/1.png",),
        ("reflection/1.png", "transmission_layer/1.png"),
        ("val_input/1.png", "val_clean/9.png"),
        ("setLQ/1.png", "setHQ/1.png"),
        ("trainA/1.png", "trainB/1.png"),
        ("I/1.png", "T/1.png"),
        ("photos/1.png", "photos_clean/1.png"),
        ("1.png", "clean/1.png"),
        ("with_reflection/1.png", "without_reflection/1.png"),
        ("reflection/1.png", "reflection_free/1.png"),
    ],
)
def test_what_may_be_targets_is_never_taken_for_photos(tmp_path, files):
    with pytest.raises(FumoError, match=r"ambiguous.*--mixed DIR --target DIR"):
        read_source(touch(tmp_path, *files))
    assert len(read_source(tmp_path, unpaired=True).entries) == len(files)


@pytest.mark.parametrize(
    "files",
    [
        ("1-I.png", "1-T.png"),
        ("1m.png", "1g.png"),
        ("7.jpg", "7_clean.jpg"),
        ("in_3.png", "label_3.png"),
        ("1.png", "1_T.png"),
    ],
)
def test_names_that_differ_only_in_a_role_are_never_photos(tmp_path, files):
    with pytest.raises(FumoError, match=r"ambiguous.*`mixed` and `target`"):
        read_source(touch(tmp_path, *files, "other.png", "another.png", "a third.png"))


def test_named_folders_settle_it(tmp_path):
    touch(tmp_path / "d", "input/1.png", "gt/1.jpg", "other/1.png")
    assert triples(Folders(tmp_path / "d/input", tmp_path / "d/gt"), tmp_path) == {"input/1.png": ("d/gt/1.jpg", None)}
    fumo("manifest", "d", "--mixed", "input", "--target", "d/gt", "-o", "m.jsonl", cwd=tmp_path)
    assert triples(tmp_path / "m.jsonl", tmp_path) == {"input/1.png": ("d/gt/1.jpg", None)}


def test_ordinary_folders_are_photos(tmp_path):
    names = [f"2024/{letter}.jpg" for letter in "abcdefghijklm"] + ["2025/a.jpg", "clean/kitchen.jpg"]
    names += ["a/1.jpg", "b/1.jpg", "2025/1a.jpg", "2025/1b.jpg", "results/race.jpg", "2025/in the park.jpg"]
    names += ["Night Out/1.jpg", "Spring clean/1.jpg", "2025/check-in.jpg", "2025/check-out.jpg"]
    touch(tmp_path, *names).joinpath("2024/loop").symlink_to(tmp_path)
    assert triples(tmp_path, tmp_path) == dict.fromkeys(names, (None, None))


def test_a_name_that_is_not_utf8_is_a_failure_of_its_own(tmp_path):
    touch(tmp_path, "fine.png", os.fsdecode(b"caf\xe9.png"))
    assert list(make_manifest(tmp_path, tmp_path / "m.jsonl").failures) == ["caf?.png"]


def test_manifests_as_people_save_them(tmp_path):
    text = '\ufeff{"mixed": "a b\\\\1.png", "target": ".//t/1.png", "reflection": null}\r\n\r\n  \r\n'
    text += '{"conditioning_image": "2.png", "image": "t/2.png", "text": "x", "id": 7}\r\n' * 2
    (tmp_path / "m.jsonl").write_bytes(text.encode())
    assert triples(tmp_path / "m.jsonl", tmp_path) == {"a b/1.png": ("t/1.png", None), "7": ("t/2.png", None)}


def test_rrw_lists(tmp_path):
    touch(tmp_path, "hf/s/frame_1.jpg", "hf/GT_hf/s_GT.png")
    (tmp_path / "list.txt").write_text("/hf//s/frame_1.jpg /hf//GT_hf/s_GT.png\nhf//s/frame_2.jpg hf/GT_hf/s_GT.png\n")
    result = make_manifest(tmp_path / "list.txt", tmp_path / "m.jsonl")
    assert list(result.failures) == ["hf/s/frame_2.jpg"]
    assert triples(tmp_path / "m.jsonl", tmp_path) == {"hf/s/frame_1.jpg": ("hf/GT_hf/s_GT.png", None)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"mixed": "a.png"}\n\n{"mixed": "b.png",}', "line 3: each line must be one JSON object"),
        (b'{"image": "a.png"}', "line 1: no `mixed`"),
        (b'{"mixed": 3}', "must be plain text"),
        (b'{"mixed": "data\\blended\\1.png"}', "backslash"),
        (b'{"mixed": "data\\test.png"}', "use /"),
        (b'{"mixed": "a.png", "id": "x"}\n{"mixed": "b.png", "id": "x"}', "lines 1 and 2"),
        ('{"mixed": "a.png"}'.encode("utf-16"), "UTF-8"),
        (b"\n", "no photos"),
        (b'{"mixed": "a.png", "traget": "b.png"}', "Rename it to `target`"),
        pytest.param(b'{"mixed": "a.png", "x": ' + b"[" * 50_000 + b"]" * 50_000 + b"}", "too deeply", id="deep"),
    ],
)
def test_a_bad_manifest_names_the_line_and_the_cause(tmp_path, content, message):
    (tmp_path / "m.jsonl").write_bytes(content)
    with pytest.raises(FumoError, match=message):
        read_source(tmp_path / "m.jsonl")


_NAMES = st.text(st.characters(codec="utf-8", min_codepoint=32, exclude_characters="/\\~"), min_size=1)


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(_NAMES, min_size=1, unique=True), st.sampled_from(["\n", "\r\n", "\n\n"]), st.booleans(), st.binary())
def test_any_names_survive_and_any_bytes_are_refused_cleanly(tmp_path, names, newline, escaped, junk):
    ids = [f"a{name}.png" for name in names]
    lines = [json.dumps({"mixed": sample_id}, ensure_ascii=escaped) for sample_id in ids]
    (manifest := tmp_path / "m.jsonl").write_bytes(newline.join(lines).encode())
    assert [entry.id for entry in read_source(manifest).entries] == ids
    manifest.write_bytes(junk)
    with pytest.raises(FumoError):
        read_source(manifest)


def test_the_holdout_never_splits_a_scene(tmp_path):
    for scene in range(10):
        touch(tmp_path / "d", f"rrw/GT_x/s{scene}_GT.png", *(f"rrw/s{scene}/{frame}.jpg" for frame in range(4)))
        for frame in range(4):  # Here only the targets' bytes show that frames belong together.
            touch(
                tmp_path / "d",
                f"drr/blended/{scene}{frame}.png",
                target := f"drr/transmission_layer/{scene}{frame}.png",
            )
            (tmp_path / "d" / target).write_text(f"scene {scene}")
    result = make_manifest(tmp_path / "d", tmp_path / "m.jsonl", holdout=0.25)
    assert list(result.written.values()) == [60, 20]
    train, held = ({(tmp_path / row["target"]).read_text() for row in read_lines(file)} for file in result.written)
    assert (len(train), len(held), train & held) == (15, 5, set())
    assert make_manifest(tmp_path / "d", tmp_path / "m.jsonl", holdout=0.25) == result


def test_one_scene_cannot_be_split(tmp_path):
    touch(tmp_path, "1.png", "2.png")
    manifest = write_lines(tmp_path / "in.jsonl", [{"mixed": f"{n}.png", "group": "g"} for n in (1, 2)])
    with pytest.raises(FumoError, match="one scene"):
        make_manifest(manifest, tmp_path / "m.jsonl", holdout=0.5)


def test_a_manifest_is_replaced_only_on_request(tmp_path):
    photos = touch(tmp_path / "d", "1.png", "2.png")
    make_manifest(photos, tmp_path / "m.jsonl", holdout=0.5)
    with pytest.raises(FumoError, match="--overwrite"):
        make_manifest(photos, tmp_path / "m.jsonl")
    make_manifest(photos, tmp_path / "m.jsonl", overwrite=True)
    assert len(read_lines(tmp_path / "m.jsonl")) == 2 and len(read_lines(tmp_path / "m.holdout.jsonl")) == 1


def test_reals_test_pairs_are_split_off(tmp_path, store, precompute):
    real = touch(
        tmp_path / "real", *(f"{role}/{n}.jpg" for role in ("blended", "transmission_layer") for n in range(2, 111))
    )
    result = make_manifest(real, tmp_path / "real.jsonl")
    assert list(result.written.values()) == [89, 20]
    assert {row["id"] for row in read_lines(tmp_path / "real.test.jsonl")} == {
        f"blended/{n}.jpg" for n in REAL_TEST_IDS
    }
    assert precompute(real, store).samples == 89
    make_manifest(tmp_path / "real.jsonl", tmp_path / "real.jsonl", holdout=0.1, overwrite=True)
    assert len(read_lines(tmp_path / "real.test.jsonl")) == 20


def numbered(root, names):
    return touch(root, *(f"{role}/{name}.jpg" for role in ("blended", "transmission_layer") for name in names))


@pytest.mark.parametrize(
    ("names", "training", "scoring"),
    [
        ([*range(1, 111), 500, "5 copy", "3 copy"], 92, 21),
        (set(range(1, 111)) - {86, 110, 7}, 89, 18),
        ({3, *set(range(1, 111)) - REAL_TEST_IDS}, 90, 1),
        (REAL_TEST_IDS, 20, 20),
        (range(1, 101), 100, 100),
        (range(300), 300, 300),
        ([f"{number:06}" for number in range(111)], 111, 111),
    ],
)
def test_real_is_split_despite_strays_and_gaps_and_other_numbered_sets_are_not(tmp_path, names, training, scoring):
    for source in (numbered(tmp_path, names), tmp_path / "transmission_layer"):
        assert [len(read_source(source, use).entries) for use in ("training", "scoring")] == [training, scoring]


def test_a_bundles_test_half_stays_out_of_training(tmp_path):
    for half in ("RR4K/train", "RR4K/test", "OpenRR/val_100", "mine"):
        numbered(tmp_path / half, [1])
    touch(tmp_path, "Nature/natural_I/1.jpg", "Nature/natural_T/1.jpg", "Nature/testB/1.jpg", "Nature/testA1/1.jpg")

    def folders(source, use):
        return {entry.id.rpartition("/")[0].removesuffix("/blended") for entry in read_source(source, use).entries}

    assert folders(tmp_path, "training") == {"RR4K/train", "Nature/natural_I", "mine"}
    assert folders(tmp_path, "scoring") == {"RR4K/test", "OpenRR/val_100", "Nature/testB", "mine"}
    assert folders(tmp_path / "OpenRR", "training") == {"val_100"}


def test_a_test_folder_of_unclear_standing_is_refused_for_training_only(tmp_path):
    for name in ("a/mine", "a/testset", "b/train", "b/eval", "c/train station", "c/val gardena"):
        numbered(tmp_path / name, [1])
    for unclear in (tmp_path / "a", sorted(tmp_path.glob("b/*"))):
        with pytest.raises(FumoError, match="--no-split-real"):
            sources.read_sources(unclear, "training")
    assert (
        len(read_source(tmp_path / "a", "scoring").entries) == len(read_source(tmp_path / "c", "training").entries) == 2
    )


def test_removal_takes_the_loose_photos_beside_pairs(tmp_path):
    touch(tmp_path, "trip/1.jpg", "tests/a_input.jpg", "tests/a_gt.jpg", "old/gt/1.jpg")
    assert [entry.id for entry in read_source(tmp_path, "removal").entries] == ["tests/a_input.jpg", "trip/1.jpg"]


def test_a_solid_object_is_one_scene(tmp_path):
    places = [f"{thing}/{setting}" for thing in "123" for setting in ("Focus/11", "Focus/13", "Thickness/3")]
    touch(tmp_path, *(f"{place}/{role}.jpg" for place in places for role in "mg"))
    assert [entry.group for entry in read_source(tmp_path).entries] == list("111222333")


def test_photos_that_cannot_be_read_are_counted_and_fail_by_name(tmp_path):
    photos = touch(tmp_path / "d", "a.jpg", "a.NEF", "b.nef", "c.jxl", "notes.txt", "a.xmp")
    (photos / "download").write_bytes(b"\xff\xd8\xff\xe0")
    (photos / "self").symlink_to("self")
    result = fumo("manifest", photos, "-o", tmp_path / "m.jsonl", status=1)
    assert "4 photos that fumo cannot read: 2 .nef, 1 .jxl, 1 no ending" in result.stderr
    assert "1 sample, 0 paired" in result.stdout
    failures = make_manifest(photos, tmp_path / "m.jsonl").failures
    assert failures.keys() == {"b.nef", "c.jxl", "download", "self"} and "link" in failures["self"]


def test_fumos_own_outputs_are_no_photos_unless_named(tmp_path):
    touch(tmp_path, "1.png", "out/1.png", "pairs/blended/1.png", "pairs/transmission_layer/1.png", "theirs/2.png")
    (tmp_path / "out/remove.json").write_text('{"format": 1, "weights": "", "strength": 1, "maps": ""}')
    (tmp_path / "pairs/synth.json").write_text('{"format": 1, "recipe": "paper"}')
    (tmp_path / "theirs/run.json").write_text('{"format": 1, "learning_rate": 0.1}')
    assert list(triples(tmp_path, tmp_path)) == ["1.png", "theirs/2.png"]
    assert read_source(tmp_path).own_outputs == ["out", "pairs"]
    assert list(triples(tmp_path / "out", tmp_path)) == ["1.png"]


@pytest.mark.parametrize(
    "text",
    [
        'mixed,target\n"a, b.png",t/1.png\n',
        "\ufeffMy pairs;\r\n;\r\n Target ; Mixed \r\nt\\1.png;a, b.png\r\n;\r\n",
        "mixed\ttarget\t\na, b.png\tt/1.png\t\n",
    ],
)
def test_a_csv_with_the_manifests_keys_is_a_manifest(tmp_path, text):
    (tmp_path / "m.csv").write_bytes(text.encode())
    assert triples(tmp_path / "m.csv", tmp_path) == {"a, b.png": ("t/1.png", None)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,b.png\n", "needs a header row"),
        ("mixed,target\na, b.png,c.png\n", "line 2: it has more cells"),
        ("mixed,gt\na.png,b.png\n", "Rename it to `target`"),
    ],
)
def test_a_bad_csv_names_the_cause(tmp_path, text, message):
    (tmp_path / "m.csv").write_text(text)
    with pytest.raises(FumoError, match=message):
        read_source(tmp_path / "m.csv")


def test_the_example_manifest_works(tmp_path, store, precompute):
    result = precompute(REPOSITORY / "manifests/example.jsonl", store)
    assert result.complete == result.samples == 3


def test_a_glob_over_a_datasets_folders_is_refused(tmp_path):
    touch(tmp_path, "blended/1.png", "transmission_layer/1.png")
    with pytest.raises(FumoError, match="looks like the targets"):
        sources.read_sources(sorted(tmp_path.iterdir()), "all")
    assert len(sources.read_sources(tmp_path / "transmission_layer", "all")[0].entries) == 1
